"""Kills a real training process at random moments, and compares its end with an unbroken run's.

The job has dropout, BatchNorm, shuffling, random augmentation in a worker, accumulation, a
schedule, an EMA and validation. It saves so often that many kills land in a save. It runs on the
best device present.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import stoker

UPDATES_PER_KILL = 12
WINDOW = 3


class Augmented(Dataset[tuple[Tensor, int]]):
    def __init__(self, count: int) -> None:
        self.inputs = torch.randn(count, 64)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        noise = torch.randn(64) * random.random() + np.random.rand()
        return self.inputs[index] + 0.1 * noise, int(self.inputs[index, :10].argmax())


def train(run_dir: Path, updates: int, progress: Connection) -> None:
    os.setsid()  # So that a kill takes the loader's workers too, as a machine's failure would.
    warnings.filterwarnings("ignore", "The save of .* never finished")
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(
        nn.Linear(64, 512),
        nn.BatchNorm1d(512),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(512, 512),
        nn.GELU(),
        nn.Linear(512, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    trainer = stoker.Trainer.add_on(stoker.TensorBoardAddon)(
        model,
        optimizer,
        DataLoader(Augmented(500), 16, shuffle=True, num_workers=1, multiprocessing_context="fork"),
        DataLoader(Augmented(40), 16),
        loss_fn=lambda output, batch: F.cross_entropy(output, batch[1]),
        scheduler=stoker.create_cosine_schedule(optimizer, 5, updates),
        ema=stoker.EMA(model, 0.99),
        config=stoker.AcceleratorConfig(grad_accum_steps=WINDOW, deterministic=True, verbose=False),
        max_updates=updates,
        run_dir=run_dir,
        checkpoint_path=run_dir / "best.safetensors",
        save_every=3,
        log_every=2,
    )
    trainer.logging = lambda _: progress.send(None)
    progress.send(None)
    trainer.fit()
    stoker.save_weights(model, run_dir / "last.safetensors")


def start(run_dir: Path, updates: int) -> tuple[Any, Connection]:
    """A process that is about to call `fit`. It then reports each batch.

    It is forked from one that has only done the imports, which saves seconds a kill.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stoker", "torch._dynamo"])
    ours, theirs = context.Pipe()
    process = context.Process(target=train, args=(run_dir, updates, theirs))
    process.start()
    theirs.close()
    ours.recv()
    return process, ours


def finish(process: Any, progress: Connection) -> None:
    with contextlib.suppress(EOFError):
        while True:
            progress.recv()
    process.join()
    if process.exitcode != 0:
        sys.exit(f"the training process failed with status {process.exitcode}")


def outcome(run_dir: Path) -> dict[str, Any]:
    records = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    names = ("loss", "train_loss", "val_loss", "lr", "grad_norm")
    stoker.export_weights(run_dir, run_dir / "ema.safetensors", ema=True)
    return {
        "log": [
            (record["step"], name, record[name])
            for record in records
            for name in names
            if name in record
        ],
        **{
            name: (run_dir / f"{name}.safetensors").read_bytes() for name in ("last", "best", "ema")
        },
    }


def newest_update(run_dir: Path) -> int:
    saved = run_dir.glob("checkpoints/update-*/manifest.json")
    return max((int(path.parent.name.removeprefix("update-")) for path in saved), default=0)


def kill_repeatedly(run_dir: Path, updates: int, kills: int, chance: random.Random) -> int:
    """Returns how many of the kills cut a save short."""
    in_saves = 0
    for remaining in range(kills, 0, -1):
        # Shares out what is left of the run. With no updates to wait for, the kill hits the resume.
        share = (updates - newest_update(run_dir)) // (remaining + 3)
        process, progress = start(run_dir, updates)
        for _ in range(0 if chance.random() < 0.15 else chance.randint(1, 2 * share) * WINDOW):
            progress.recv()
        time.sleep(chance.uniform(0, 0.03))
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        if process.exitcode != -signal.SIGKILL:
            sys.exit(f"the training process ended by itself, with status {process.exitcode}")
        in_saves += any(run_dir.rglob("*.stoker-partial"))
    return in_saves


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    arguments = parser.parse_args(argv)
    updates = UPDATES_PER_KILL * (arguments.kills + 10)

    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Path(folder, "whole"), Path(folder, "killed")
        finish(*start(whole, updates))
        in_saves = kill_repeatedly(killed, updates, arguments.kills, random.Random(arguments.seed))
        reached = newest_update(killed)
        finish(*start(killed, updates))
        expected, got = outcome(whole), outcome(killed)

    print(f"{arguments.kills} kills, {in_saves} in a save, up to update {reached} of {updates}")
    if differing := [name for name in expected if got[name] != expected[name]]:
        sys.exit(f"these differ from the unbroken run's: {', '.join(differing)}")
    print("The last, best and EMA weights and the log equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
