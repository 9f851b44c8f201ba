"""Time whole runs of Transformers' and Lightning's Trainers, with `stoker.enable()` and without.

A run is the one call of `train` or `fit`, from a cold start and with the host's defaults, but for
saving and progress bars. Each has a new process. The two take turns, and the speed-up is the median
ratio of neighbouring runs.
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import lightning
import torch
import transformers
from contenders import RATE, trainable
from finetunes import JOBS
from machine import describe_machine
from models import Job
from torch.utils.data import DataLoader
from turns import ratio, seconds

import stoker

Run = Callable[[], object]


def in_transformers(job: Job, batches: list[Any], folder: str) -> Run:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,  # Each sample is a ready batch.
        num_train_epochs=1,
        learning_rate=RATE,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(job.model, arguments, lambda one: one[0], batches)
    trainer.remove_callback(transformers.PrinterCallback)
    return lambda: trainer.train()


def in_lightning(job: Job, batches: Any, folder: str) -> Run:
    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any) -> torch.Tensor:
            return job.loss(self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(trainable(self.model), RATE)

    module = Module()
    module.model = job.model
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return lambda: trainer.fit(module, DataLoader(batches, batch_size=None))


HOSTS = {"transformers": in_transformers, "lightning": in_lightning}
RUNS = ["transformers:chat", "transformers:bert", "lightning:bert", "lightning:mobilenet"]


def time_run(host: str, name: str, steps: int, is_enabled: bool) -> float:
    torch.manual_seed(0)
    job = JOBS[name]()
    batches = [job.batches[step % len(job.batches)] for step in range(steps)]
    if is_enabled:
        stoker.enable()
    with tempfile.TemporaryDirectory() as folder:
        return seconds(HOSTS[host](job, batches, folder))


def in_new_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(time_run, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="HOST:JOB")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    runs = [run.partition(":")[::2] for run in options.runs]
    if not all(host in HOSTS and name in JOBS for host, name in runs):
        parser.error(f"a run is one of {list(HOSTS)}, a colon, and one of {list(JOBS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    print(describe_machine())
    print(f"transformers {transformers.__version__}, lightning {lightning.__version__}")
    print(f"{'host':14}{'job':11}{'plain s':>9}{'enabled s':>11}{'speed-up':>10}")
    for host, name in runs:
        plain, enabled = [], []
        for _ in range(options.rounds):
            plain.append(in_new_process(host, name, options.steps, False))
            enabled.append(in_new_process(host, name, options.steps, True))
        times = f"{statistics.median(plain):9.1f}{statistics.median(enabled):11.1f}"
        print(f"{host:14}{name:11}{times}{ratio(plain, enabled):10.2f}", flush=True)


if __name__ == "__main__":
    main()
