"""What the Trainer, its data path and its saves cost, each beside the plain way."""

import argparse
import importlib
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from turns import ratio, seconds, take_turns

import stoker

QUIET = stoker.AcceleratorConfig(verbose=False)


def milliseconds(times: list[float]) -> str:
    return f"{statistics.median(times) * 1e3:8.1f} ms"


def saves(arguments: argparse.Namespace, folder: Path) -> None:
    """The call's own time, and all that a loop loses until the save is on the disk."""
    layers = max(1, round(arguments.megabytes / 12.6))
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())
    accelerator = stoker.Accelerator(model, optimizer, config=QUIET)
    batch = torch.randn(16, 1024)

    def step() -> None:
        accelerator.step(batch, lambda model, batch: model(batch).square().mean())

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def with_stoker() -> Callable[[], object]:
        accelerator.save(folder / "stoker", background=True)
        return accelerator.wait_for_save

    def with_torch_save() -> Callable[[], object]:
        torch.save(state(), folder / "torch.pt")
        return os.sync  # Not timed: torch.save itself is not durable.

    def with_async_save() -> Callable[[], object]:
        future: Any = dcp.async_save(state(), checkpoint_id=folder / "dcp", no_dist=True)  # type: ignore[attr-defined]
        return future.result  # type: ignore[no-any-return]

    def train() -> None:
        for _ in range(arguments.steps_after_save):
            step()

    ways = {"Stoker": with_stoker, "torch.save": with_torch_save, "async_save": with_async_save}
    calls: dict[str, list[float]] = {name: [] for name in ways}

    def lost_to(name: str) -> float:
        before = seconds(train)
        start = time.perf_counter()
        finish = ways[name]()
        calls[name].append(time.perf_counter() - start)
        during = seconds(train)
        finish()
        return calls[name][-1] + during - (before + seconds(train)) / 2

    step()
    warnings.filterwarnings("ignore", module="torch.distributed")
    lost = take_turns([partial(lost_to, name) for name in ways], arguments.seconds)
    print(f"A save of {3 * sum(p.nbytes for p in model.parameters()) / 1e6:.0f} MB")
    print(f"{'':14}{'stall':>11}{'Stoker / it':>13}{'first':>11}{'lost in all':>13}")
    for name, in_all in zip(ways, lost, strict=True):
        first, *later = calls[name]
        against = ratio(calls["Stoker"][1:], later)
        stalls = f"{milliseconds(later)}{against:13.2f}{milliseconds([first])}"
        print(f"{name:14}{stalls}  {milliseconds(in_all)}")


def overhead(arguments: argparse.Namespace, folder: Path) -> None:
    """Two loops on one model, in turns. The Trainer logs and shows progress."""
    job = getattr(importlib.import_module(arguments.module), arguments.job)()
    optimizer = torch.optim.AdamW(job.model.parameters())
    trainer = stoker.Trainer(
        job.model, optimizer, job.batches * 10**6, forward_fn=job.loss, run_dir=folder / "run"
    )
    bare = stoker.Accelerator(job.model, optimizer, config=QUIET)
    turn, steps = 50, 0
    times: list[list[float]] = [[], []]
    began = end = time.perf_counter()
    end += arguments.seconds

    def bare_loop() -> None:
        for index in range(turn):
            bare.step(job.batches[index % len(job.batches)], job.loss)

    def take_turn(_: object) -> None:
        nonlocal began, steps
        steps += 1
        if steps % turn == 0:
            times[0].append(time.perf_counter() - began)
            times[1].append(seconds(bare_loop))
            began = time.perf_counter()
            if began > end and len(times[0]) > 5:
                trainer.stop()

    trainer.logging = take_turn  # type: ignore[assignment, method-assign]
    trainer.fit()
    ours, plain = times[0][1:], times[1][1:]
    each = statistics.median(plain) / turn * 1e3
    print(f"The Trainer adds {ratio(ours, plain) - 1:.1%} to a bare step of {each:.2f} ms")


def data(arguments: argparse.Namespace, _: Path) -> None:
    for shape, size in [((512,), 32), ((128,), 256), ((3, 32, 32), 128)]:
        dataset = TensorDataset(torch.randn(8192, *shape), torch.randint(10, (8192,)))
        plain = DataLoader(dataset, size, shuffle=True)
        model = nn.Linear(1, 1)
        ours = stoker.Accelerator(model, stoker.SGD(model.parameters()), plain, QUIET).dataloader

        def timed(loader: Any) -> Callable[[], float]:
            return lambda: seconds(lambda: sum(1 for _ in loader))

        theirs, mine = take_turns([timed(plain), timed(ours)], arguments.seconds / 10)
        each = statistics.median(mine) / len(plain) * 1e6
        speed = f"{ratio(theirs, mine):.1f} times DataLoader's speed"
        print(f"Batches of {[size, *shape]}: {each:.0f} us, {speed}")


def memory(arguments: argparse.Namespace, folder: Path) -> None:
    """With logs, TensorBoard, validation, an EMA and saves all on."""
    model = nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.1), nn.Linear(64, 10))
    dataset = TensorDataset(torch.randn(4000, 32), torch.randint(10, (4000,)))
    trainer = stoker.Trainer.add_on(stoker.TensorBoardAddon)(
        model,
        torch.optim.AdamW(model.parameters()),
        DataLoader(dataset, 8, shuffle=True),
        DataLoader(dataset, 1000),
        loss_fn=lambda output, batch: nn.functional.cross_entropy(output, batch[1]),
        ema=stoker.EMA(model),
        config=QUIET,
        max_updates=arguments.steps,
        run_dir=folder / "long",
    )
    resident: list[str] = []

    def note(_: object) -> None:
        if trainer.updates % (arguments.steps // 5) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident.append(f"{pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.1f}")

    trainer.logging = note
    trainer.fit()
    print(f"Resident MiB after each fifth of {arguments.steps:,} steps: {', '.join(resident)}")


def main() -> None:
    cases = {case.__name__: case for case in (memory, data, overhead, saves)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--module", default="models", help="where the job for `overhead` is")
    parser.add_argument("--job", default="perceptron")
    parser.add_argument("--megabytes", type=float, default=260)
    parser.add_argument("--steps-after-save", type=int, default=30)
    parser.add_argument("--steps", type=int, default=100_000, help="for `memory`")
    parser.add_argument(
        "--folder", type=Path, help="on the disk to measure; default: a temporary one"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in arguments.cases:
            cases[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
