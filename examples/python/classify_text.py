"""Fine-tune DistilBERT with Transformers' Trainer, to tell which package a docstring is from."""

import argparse
import random
import time
from typing import Any

from docstrings import documented_functions
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import stoker

PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest"]


def accuracy(result: Any) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--output", default="runs/classify-text")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--plain", action="store_true", help="train without Stoker")
    run = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    rows = [
        {**tokenizer(docstring, truncation=True, max_length=64), "label": label}
        for label, package in enumerate(PACKAGES)
        for _, docstring in documented_functions(f"{package}/*.py")
    ]
    random.shuffle(rows)
    held_out = len(rows) // 5
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(run.model, num_labels=len(PACKAGES)),
        TrainingArguments(
            run.output,
            num_train_epochs=run.epochs,
            per_device_train_batch_size=16,
            learning_rate=1e-4,
        ),
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    if not run.plain:
        stoker.attach(trainer)

    start = time.perf_counter()
    trainer.train()
    metrics = trainer.evaluate()
    print(
        f"accuracy {metrics['eval_accuracy']:.4f} and loss {metrics['eval_loss']:.4f} "
        f"after {time.perf_counter() - start:.1f} s"
    )


if __name__ == "__main__":
    main()
