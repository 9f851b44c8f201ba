"""Train a character GPT at the settings of nanoGPT's example for a CPU.

On Tiny Shakespeare, nanoGPT reports a held-out loss of 1.88. examples/cpp/shakespeare.cpp is the
same program, and each takes the other's weights.
"""

import argparse
import time
from pathlib import Path

import torch
from gpt import CONTEXT, Gpt, encode, next_character_loss, random_batch, read_text
from torch import Tensor, nn

import stoker

BATCH = 12


@torch.no_grad()
def held_out_loss(model: Gpt, ids: Tensor) -> float:
    rows = ids.unfold(0, CONTEXT + 1, CONTEXT).to(model.positions.device)
    parts = [(part[:, :-1], part[:, 1:]) for part in rows.split(64)]
    return sum(next_character_loss(model, part).item() * len(part[0]) for part in parts) / len(rows)


def train(model: Gpt, ids: Tensor, updates: int, plain: bool) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.99))
    schedule = stoker.get_scheduler("cosine", optimizer, updates // 20, updates, min_lr=1e-4)
    batches = (random_batch(ids, BATCH) for _ in range(updates))
    if not plain:
        accelerator = stoker.Accelerator(model, optimizer, scheduler=schedule)
        for batch in batches:
            accelerator.step(batch, next_character_loss)
        accelerator.flush()
        return
    for batch in batches:
        next_character_loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--load", type=Path, help="weights to start from")
    parser.add_argument("--save", type=Path, help="a file for the weights")
    parser.add_argument("--plain", action="store_true", help="train on the CPU without Stoker")
    run = parser.parse_args()
    if run.updates < 1:
        parser.error(f"--updates must be 1 or more, but got {run.updates}")

    torch.manual_seed(0)
    ids, alphabet = encode(read_text(run.text))
    split = len(ids) * 9 // 10
    model = Gpt(len(alphabet))
    torch.optim.SGD(model.parameters())  # The first optimizer imports much, which is not timed.
    if run.load:
        stoker.load_weights(model, run.load)
        print(f"held-out loss as loaded: {held_out_loss(model, ids[split:]):.5f}")

    start = time.perf_counter()
    train(model, ids[:split], run.updates, run.plain)
    seconds = time.perf_counter() - start
    print(f"held-out loss: {held_out_loss(model, ids[split:]):.5f} after {seconds:.1f} s")
    if run.save:
        stoker.save_weights(model, run.save)


if __name__ == "__main__":
    main()
