"""Teach a chat model to write docstrings, with TRL and LoRA, within a memory budget.

Kill it at any moment, and run it again: it goes on from its last checkpoint. At the end,
OUTPUT/model is a folder that Transformers loads.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from docstrings import documented_functions
from peft import LoraConfig
from transformers import pipeline, set_seed
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import stoker


def question(code: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Describe this function.\n\n{code}"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("runs/chat"))
    parser.add_argument("--budget", default="1GiB")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plain", action="store_true", help="train without Stoker")
    run = parser.parse_args()

    set_seed(0)
    rows = [
        {"prompt": question(code), "completion": [{"role": "assistant", "content": text}]}
        for code, text in documented_functions("[a-h]*.py")
        if len(code) < 400 and "\n" not in text
    ]
    arguments = SFTConfig(
        str(run.output),
        max_steps=run.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=5,
        save_steps=5,
        bf16=False,
        activation_checkpointing=False,
    )
    trainer = SFTTrainer(
        run.model,
        arguments,
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    if not run.plain:
        stoker.attach(trainer, memory_budget=run.budget)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(run.output))
    if not run.plain:
        print(trainer.stoker.report())

    folder = run.output / "model"
    trainer.model.merge_and_unload().save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)
    chat = pipeline("text-generation", str(folder))
    prompt = question("def is_even(number):\n    return number % 2 == 0")
    print(chat(prompt, max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]["content"])


if __name__ == "__main__":
    main()
