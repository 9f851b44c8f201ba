"""Fine-tune all of a Hugging Face language model in half the memory that it plainly takes.

Kill it at any moment, and run it again: it goes on from its last checkpoint. At the end,
OUTPUT/model is a folder that Transformers loads.
"""

import argparse
from pathlib import Path

import torch
from language import language_loss, token_rows
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker


def plain_peak_mib(name: str, batch: Tensor) -> float:
    """Of a loop without Stoker, once its optimizer has state."""
    tracker = stoker.MemoryTracker()
    tracker.start()
    before = tracker.stop()["peak_mb"]  # A GPU's libraries keep workspaces, which no budget counts.
    tracker.start()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    for _ in range(2):
        language_loss(model, batch.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return float(tracker.stop()["peak_mb"] - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", help="default: Python's own help topics")
    parser.add_argument("--output", type=Path, default=Path("runs/within-budget"))
    parser.add_argument("--budget", help="such as 1GiB; default: half of the measured plain peak")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--updates", type=int, default=40)
    run = parser.parse_args()

    train_rows, held_out_rows = token_rows(run.model, run.text, run.context)
    budget = run.budget or f"{plain_peak_mib(run.model, train_rows[:4]) / 2:.1f}MiB"
    print(f"budget: {budget}")

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    trainer = stoker.Trainer(
        model,
        optimizer,
        DataLoader(train_rows, 4, shuffle=True),
        DataLoader(held_out_rows, 4),
        forward_fn=language_loss,
        scheduler=stoker.create_cosine_schedule(optimizer, run.updates // 10, run.updates),
        max_updates=run.updates,
        save_every=10,
        run_dir=run.output / "run",
        config=stoker.AcceleratorConfig(dtype="auto", memory_budget=budget),
    )
    before = trainer.validate()["val_loss"]
    after = trainer.fit()["val_loss"][-1]
    print(trainer.accelerator.plan)

    folder = run.output / "model"
    stoker.export_weights(run.output / "run", folder)
    AutoTokenizer.from_pretrained(run.model).save_pretrained(folder)
    exported = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        again = sum(language_loss(exported, row[None]).item() for row in held_out_rows)
    print(
        f"validation loss: {before:.4f} at first, {after:.4f} at the end, "
        f"{again / len(held_out_rows):.4f} as Transformers loads {folder}"
    )


if __name__ == "__main__":
    main()
