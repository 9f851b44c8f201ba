"""Trains random jobs under Stoker's default options beside a plain loop, and holds them equal.

Each job runs in processes of its own: plainly, under Stoker, and under Stoker with a SIGKILL.
The first two must agree to rounding, and the last two bit for bit.
"""

import argparse
import copy
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An optimizer imports it, which takes seconds in each process.
from plain import PlainRun
from recipes import EPOCHS, Job, Recipe
from torch import Tensor

import stoker

TOLERANCE = 1e-3
"""Of how far training has moved the weights, and of a loss."""


def under_stoker(job: Job, run_dir: Path | None = None, killed_at: int = 0) -> dict[str, Any]:
    recipe, steps = job.recipe, 0

    class Run(stoker.Trainer):
        def train_step(self, batch: Any) -> Mapping[str, Any]:
            nonlocal steps
            if (steps := steps + 1) == killed_at:
                os.killpg(0, signal.SIGKILL)
            return {"loss": job.loss(batch, self.updates + self.accelerator.skipped)}

        def test_step(self, batch: Any) -> Mapping[str, Any]:
            return {"loss": job.loss(batch)}

        def on_epoch_end(self, metrics: dict[str, float]) -> None:
            job.end_epoch(self.epoch)

    trainer = Run(
        job.model,
        job.optimizer,
        job.train_loader,
        job.val_loader,
        scheduler=job.scheduler,
        ema=stoker.EMA(job.model) if recipe.ema else None,
        epochs=EPOCHS,
        run_dir=run_dir,
        save_every=recipe.save_every if run_dir else None,
        device="cpu",
        config=stoker.AcceleratorConfig(
            grad_accum_steps=recipe.grad_accum_steps,
            scheduler_interval="epoch" if recipe.scheduler == "epochs" else None,
            verbose=False,
        ),
    )
    history = trainer.fit()
    last = copy.deepcopy(job.model.state_dict())
    trainer.load_best()
    losses = {name: history[name] for name in ("train_loss", "val_loss")}
    return {"last": last, "best": job.model.state_dict(), "history": losses}


def in_process(work: Callable[[], Any], folder: Path, status: int = 0) -> Any:
    def main() -> None:
        os.setpgid(0, 0)  # So that a kill takes the loader's workers too.
        warnings.simplefilter("error", UserWarning)
        for expected in ("Stoker skipped", "The save of", "This DataLoader will create"):
            warnings.filterwarnings("ignore", expected)
        torch.save(work(), folder / "result")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    assert process.exitcode == status, f"a process ended with status {process.exitcode}"
    return torch.load(folder / "result") if status == 0 else None


def distance(a: dict[str, Tensor], b: dict[str, Tensor]) -> float:
    """Counters are left out, since they would outweigh the rest."""
    floats = [name for name in a if a[name].is_floating_point()]
    return math.hypot(*(float((a[name] - b[name]).norm()) for name in floats))


def check(recipe: Recipe, folder: Path) -> float:
    """Returns the error of the last weights."""
    first = in_process(lambda: Job(recipe).model.state_dict(), folder)
    plain = in_process(lambda: PlainRun(Job(recipe)).train(), folder)
    unbroken = in_process(lambda: under_stoker(Job(recipe)), folder)
    errors = {
        name: distance(unbroken[name], plain[name]) / distance(plain[name], first)
        for name in ("last", "best")
    }
    assert all(error < TOLERANCE for error in errors.values()), f"the weights are off by {errors}"
    torch.testing.assert_close(unbroken["history"], plain["history"], rtol=TOLERANCE, atol=0)

    batches = EPOCHS * math.ceil(recipe.samples / recipe.batch_size)
    step = random.Random(recipe.seed).randint(2, batches)
    in_process(lambda: under_stoker(Job(recipe), folder / "run", step), folder, -signal.SIGKILL)
    resumed = in_process(lambda: under_stoker(Job(recipe), folder / "run"), folder)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    return errors["last"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    arguments = parser.parse_args()
    errors = []
    for recipe in map(Recipe.draw, range(arguments.seed, arguments.seed + arguments.jobs)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                errors.append(check(recipe, Path(folder)))
            except AssertionError as error:
                print(f"{recipe}\n  {error}", flush=True)
    print(f"{len(errors)} of {arguments.jobs} jobs agree, within {max(errors, default=0):.0e}")
    sys.exit(len(errors) != arguments.jobs)


if __name__ == "__main__":
    main()
