"""Kills Transformers, TRL and Lightning runs at random moments, and compares their ends.

Each job of tests/helpers/host_jobs.py is attached, and started again by its host's own call. It has
loader workers, and saves so often that many kills land in a save. Its weights and its log must end
as the unbroken run's, bit for bit.
"""

import argparse
import contextlib
import importlib
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
    "1"  # Else an import that looks for GPUs spoils forks.
)
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
host_jobs = importlib.import_module("host_jobs")

UPDATES_PER_EPOCH = 4
UPDATES_PER_KILL = 4
PATIENCE = 300
"""Seconds without an update, after which a run is taken to hang."""
SAVING = "saving"
STREAM = "transformers-stream"
JOBS = host_jobs.JOBS | {STREAM: host_jobs.TransformersJob}


@dataclass
class Run:
    host: str
    ranks: int
    updates: int
    memory_budget: str | None
    on_gpu: bool
    folder: Path


def make_job(run: Run, after_update: Any) -> Any:
    epochs = run.updates // UPDATES_PER_EPOCH
    if run.host == "lightning":
        saver = host_jobs.lightning.pytorch.callbacks.ModelCheckpoint
        options = {
            "max_epochs": epochs,
            "workers": {"num_workers": 1, "persistent_workers": True},
            "saving": {"every_n_train_steps": 1, "save_last": True},
            # Validations fall within windows too.
            "callbacks": [saver(run.folder / "best", monitor="val_loss", save_last=True)],
        }
    elif run.host == STREAM:
        options = {"data": host_jobs.TokenStream(23 * run.ranks - 1), "max_steps": run.updates}
    else:
        options = {
            "num_train_epochs": epochs,
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": run.host == "transformers",
            "save_total_limit": 1,
        }
    if run.on_gpu and run.host == "lightning":
        options |= {"accelerator": "gpu", "deterministic": True}
    elif run.on_gpu:
        options |= {"use_cpu": False, "ddp_backend": None, "full_determinism": True}
    job = JOBS[run.host](run.folder, after_update=after_update, **options)
    budget = {"memory_budget": run.memory_budget} if run.memory_budget else {}
    return host_jobs.attach(job, **budget)


def mark_saves(run: Run, trainer: Any) -> None:
    """A kill in a save leaves a file behind."""
    name = "save_checkpoint" if run.host == "lightning" else "_save_checkpoint"
    save, mark = getattr(trainer, name), run.folder.with_suffix(f".{SAVING}")

    def marked(*args: Any, **kwargs: Any) -> None:
        mark.touch()
        save(*args, **kwargs)
        mark.unlink()

    setattr(trainer, name, marked)


def train(run: Run, rank: int, port: int, progress: Connection) -> None:
    os.setsid()  # So that a kill takes the loader's workers too, as a machine's failure would.
    if run.ranks > 1:  # As torchrun does.
        place = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        sizes = {"WORLD_SIZE": run.ranks, "LOCAL_WORLD_SIZE": run.ranks, "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in (place | sizes).items()})
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    host_jobs.transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*unbroken run")
    job = make_job(run, progress.send if rank == 0 else None)
    if rank == 0:
        mark_saves(run, job.trainer)
        progress.send(0)
    job.resume()
    if rank == 0:
        torch.save(job.outcome(), run.folder.with_suffix(".outcome"))


def start(run: Run) -> tuple[list[Any], Connection]:
    """Ranks that are about to train. The first then reports the number of each update.

    They are forked from this process, which has only done the imports. That saves seconds a kill.
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    ranks = [context.Process(target=train, args=(run, at, port, theirs)) for at in range(run.ranks)]
    for process in ranks:
        process.start()
    theirs.close()
    return ranks, ours


def next_update(progress: Connection) -> int:
    if not progress.poll(PATIENCE):
        raise TimeoutError("the run hangs")
    return int(progress.recv())


def kill(ranks: list[Any]) -> None:
    for process in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # In case it has no group of its own yet.
    for process in ranks:
        process.join()


def finish(run: Run) -> Any:
    ranks, progress = start(run)
    try:
        with contextlib.suppress(EOFError):
            while True:
                next_update(progress)
        for process in ranks:
            process.join(PATIENCE)
    finally:
        kill(ranks)
    if statuses := [process.exitcode for process in ranks if process.exitcode]:
        sys.exit(f"{run.host} failed with status {statuses[0]}")
    return torch.load(run.folder.with_suffix(".outcome"), "cpu")


def kill_repeatedly(run: Run, kills: int, chance: random.Random) -> tuple[int, int]:
    """Returns how many of the kills cut a save short, and the last update that was reached."""
    in_saves = reached = 0
    mark, pace = run.folder.with_suffix(f".{SAVING}"), 0.05
    for remaining in range(kills, 0, -1):
        # Shares out what is left of the run. With no updates to wait for, the kill hits the resume.
        share = max((run.updates - reached) // (remaining + 2), 1)
        goal = 0 if chance.random() < 0.15 else reached + chance.randint(1, 2 * share - 1)
        ranks, progress = start(run)
        try:
            times = {next_update(progress): time.monotonic()}
            while max(times) < goal:
                times.setdefault(next_update(progress), time.monotonic())
            if len(times) > 2:
                before, latest = sorted(times.values())[-2:]
                pace = latest - before
            time.sleep(chance.uniform(0, pace))
        except EOFError:
            sys.exit(f"{run.host} ended by itself")
        finally:
            kill(ranks)
        reached = max(reached, *times)
        in_saves += mark.exists()
        mark.unlink(missing_ok=True)
    return in_saves, reached


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--memory-budget", help="for stoker.attach, such as 2MB")
    parser.add_argument("--gpu", action="store_true", help="one for each rank")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    arguments = parser.parse_args(argv)
    updates, chance = UPDATES_PER_KILL * (arguments.kills + 3), random.Random(arguments.seed)
    host_jobs.import_hosts(arguments.hosts)

    failures = 0
    for host in arguments.hosts:
        for ranks in arguments.ranks:
            with tempfile.TemporaryDirectory() as folder:
                whole, killed = (
                    Run(
                        host,
                        ranks,
                        updates,
                        arguments.memory_budget,
                        arguments.gpu,
                        Path(folder, name),
                    )
                    for name in ("whole", "killed")
                )
                expected = finish(whole)
                in_saves, reached = kill_repeatedly(killed, arguments.kills, chance)
                differing = host_jobs.differences(finish(killed), expected)
            failures += bool(differing)
            print(
                f"{host} on {ranks} rank{'s' * (ranks > 1)}: {arguments.kills} kills, "
                f"{in_saves} in a save, up to update {reached} of {updates}:",
                f"{', '.join(differing)} differ" if differing else "the same, bit for bit",
                flush=True,
            )
    if failures:
        sys.exit(f"{failures} of the runs differ from the unbroken ones")


if __name__ == "__main__":
    main()
