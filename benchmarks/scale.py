"""Run a job at its usual size and at ten times that, and give the growth of time and memory.

Each run is a Trainer with AdamW, an EMA and a run_dir, in a process of its own. It trains, saves,
is resumed, and exports its weights. Memory is the peak growth of resident memory. The two sizes
take turns, and each figure is the least of its rounds.

A cost holds if it grows at most 12 times. Resuming and exporting also hold if they grow no more
than a plain read of the checkpoint's files into fresh memory, which shows what the machine's disk
and pages do at that size. A cost that does not hold has a "!". "torch's passes" are the job's
forward and backward passes in a bare loop, which show how much of a fit's growth is torch's own.
"""

import argparse
import gc
import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from machine import describe_machine, kibibytes
from torch import nn
from turns import seconds

import stoker

MOST_GROWTH = 12
COLUMNS = ("fit, s", "resume, s", "export, s", "plain read, s", "torch's passes, s", "MiB")


@dataclass(frozen=True)
class Size:
    tensors: int = 4
    elements: int = 64
    steps: int = 20
    """Of each call of fit."""
    calls: int = 1
    batches: int = 100
    """Of an epoch."""
    save_every: int | None = 2_000
    log_every: int = 50
    budget: str | None = None
    has_layers: bool = False
    """Whether each tensor is in a module of its own."""
    has_tensorboard: bool = False


# The usual size, and which of its fields grows.
CASES = {
    "parameters": (Size(tensors=20, elements=250_000), "elements"),
    "tensors": (Size(tensors=2_000, steps=10), "tensors"),
    "tensors, under a budget": (Size(tensors=1_000, steps=5, budget="1GiB"), "tensors"),
    "layers": (Size(tensors=500, steps=5, has_layers=True), "tensors"),
    "steps": (Size(steps=5_000), "steps"),
    "epochs, each saved": (Size(steps=300, batches=1, save_every=None), "steps"),
    "calls of fit": (Size(calls=50, steps=20, log_every=1, has_tensorboard=True), "calls"),
    "checkpoint bytes": (Size(tensors=20, elements=800_000, steps=1), "elements"),
}


def loss_of(weights: Any, batch: torch.Tensor) -> torch.Tensor:
    return torch.stack([weight.sum() for weight in weights.parameters()]).mean() * batch


def make_model(size: Size) -> nn.Module:
    weights = (torch.ones(size.elements) for _ in range(size.tensors))
    if size.has_layers:
        return nn.ModuleList(nn.ParameterList([weight]) for weight in weights)
    return nn.ParameterList(weights)


def run_bare_passes(size: Size) -> None:
    model = make_model(size)
    for _ in range(size.steps * size.calls):
        loss_of(model, torch.ones(())).backward()
        model.zero_grad()


def make_trainer(size: Size, run_dir: Path) -> stoker.Trainer:
    model = make_model(size)
    add_ons = [stoker.TensorBoardAddon] * size.has_tensorboard
    trainer: stoker.Trainer = stoker.Trainer.add_on(*add_ons)(
        model,
        torch.optim.AdamW(model.parameters()),
        [torch.ones(())] * size.batches,
        forward_fn=loss_of,
        ema=stoker.EMA(model),
        max_updates=size.steps * size.calls,
        save_every=size.save_every,
        log_every=size.log_every,
        run_dir=run_dir,
        device="cpu",
        config=stoker.AcceleratorConfig(verbose=False, memory_budget=size.budget),
    )
    return trainer


def train(size: Size, run_dir: Path) -> None:
    trainer = make_trainer(size, run_dir)
    for call in range(1, size.calls + 1):
        trainer.max_updates = size.steps * call
        trainer.fit()


def plain_read_seconds(run_dir: Path) -> float:
    """From the disk, since a save leaves nothing in the page cache for a resume to find."""
    files = [*max((run_dir / "checkpoints").iterdir()).iterdir()]
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    held: list[bytes] = []
    return seconds(lambda: held.extend(path.read_bytes() for path in files))


def seconds_alone(work: Callable[[], object]) -> float:
    """Without what came before: its garbage, and the copying of a forked heap's pages."""
    gc.collect()
    return seconds(work)


def measure(size: Size) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train(replace(size, tensors=1, elements=1, steps=2, calls=1), folder / "warm-up")
        gc.collect()
        resting = kibibytes("VmRSS")
        times = [
            seconds_alone(lambda: train(size, folder / "run")),
            seconds_alone(lambda: make_trainer(size, folder / "run").fit()),
            seconds_alone(
                lambda: stoker.export_weights(folder / "run", folder / "ema.pt", ema=True)
            ),
        ]
        mebibytes = (kibibytes("VmHWM") - resting) / 1024
        bare = seconds_alone(lambda: run_bare_passes(size))
        return [*times, plain_read_seconds(folder / "run"), bare, mebibytes]


def least(rounds: list[list[float]]) -> list[float]:
    return [min(figures) for figures in zip(*rounds, strict=True)]


def cells_of(small: list[float], large: list[float]) -> list[str]:
    growths = [b / max(a, 1e-6) for a, b in zip(small, large, strict=True)]
    of_reading = max(MOST_GROWTH, growths[COLUMNS.index("plain read, s")])
    limits = [MOST_GROWTH, of_reading, of_reading, math.inf, math.inf, MOST_GROWTH]
    return [
        f"{a:.3f} to {b:.3f} ({growth:.1f}x){'!' if growth > limit else ' '}"
        for a, b, growth, limit in zip(small, large, growths, limits, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shrink", type=int, default=1, help="divides the usual sizes")
    parser.add_argument("--rounds", type=int, default=2)
    run = parser.parse_args()

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stoker", "torch._dynamo"])
    print(describe_machine())
    print(f"{'Ten times the':24}" + "".join(f"{name:>29} " for name in COLUMNS))
    too_fast = 0
    for name in run.cases:
        usual, field = CASES[name]
        amount: Any = max(getattr(usual, field) // run.shrink, 1)
        sizes = [replace(usual, **{field: amount * factor}) for factor in (1, 10)]
        with context.Pool(1, maxtasksperchild=1) as pool:
            figures = pool.map(measure, sizes * run.rounds, chunksize=1)
        cells = cells_of(least(figures[::2]), least(figures[1::2]))
        too_fast += sum(cell.endswith("!") for cell in cells)
        print(f"{name:24}" + "".join(f"{cell:>30}" for cell in cells), flush=True)
    print(f"Costs that do not hold: {too_fast}")


if __name__ == "__main__":
    main()
