"""A step on two ranks of one thread each, beside torch's DDP and FSDP2; and what a rank holds."""

import argparse
import importlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from turns import PAGE_KEEPING_MALLOC, ratio, seconds, take_turns

import stoker

Step = Callable[[], object]


def make_job(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    return importlib.import_module(options.module).JOBS[options.job]()


def torchs_step(job: Any, is_sharded: bool) -> Step:
    """An expert's loop: fused AdamW, and buckets that hold the gradients."""
    model = job.model
    if is_sharded:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*stoker.recompute.blocks_to_plan(model), model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = itertools.cycle(job.batches)

    def step() -> None:
        job.loss(model, next(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def accelerate(job: Any, mesh: str | None, ema: stoker.EMA | None = None) -> stoker.Accelerator:
    config = stoker.AcceleratorConfig(
        dtype="fp32", distributed=bool(mesh), mesh=mesh, verbose=False
    )
    optimizer = torch.optim.AdamW(job.model.parameters())
    return stoker.Accelerator(job.model, optimizer, config=config, ema=ema, device="cpu")


def stokers_step(job: Any, mesh: str | None) -> Step:
    accelerator, batches = accelerate(job, mesh), itertools.cycle(job.batches)
    return lambda: accelerator.step(next(batches), job.loss)


def share_of_state(job: Any) -> Callable[[], float]:
    whole, ema = 4 * stoker.estimate_model_memory(job.model), stoker.EMA(job.model)
    accelerator = accelerate(job, "fsdp:-1", ema)
    accelerator.step(job.batches[0], job.loss)
    moments = [each for entry in accelerator.optimizer.state.values() for each in entry.values()]
    held = [*job.model.parameters(), *moments, *ema.state_dict()["averages"].values()]
    return lambda: sum(each.untyped_storage().nbytes() for each in held) / whole


def timed(step: Step) -> Callable[[], float]:
    return lambda: seconds(step)


WAYS: dict[str, Callable[[Any], Callable[[], float]]] = {
    "apart": lambda job: timed(stokers_step(job, None)),
    "dp": lambda job: timed(stokers_step(job, "dp:-1")),
    "DDP": lambda job: timed(torchs_step(job, is_sharded=False)),
    "fsdp": lambda job: timed(stokers_step(job, "fsdp:-1")),
    "FSDP2": lambda job: timed(torchs_step(job, is_sharded=True)),
    "state": share_of_state,
}


def be_rank(pipe: Connection, way: str, options: argparse.Namespace, **place: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", **place)
    measure = WAYS[way](make_job(options))
    with suppress(EOFError):
        while pipe.recv():
            pipe.send(measure())


def start_job(way: str, size: int, options: argparse.Namespace, folder: str) -> Callable[[], float]:
    """Processes of its own, so that torch runs without Stoker's pool. The worst rank counts."""
    context, pipes = multiprocessing.get_context("spawn"), []
    store = f"file://{tempfile.mkdtemp(dir=folder)}/store"
    for rank in range(size):
        ours, theirs = context.Pipe()
        place = {"init_method": store, "rank": rank, "world_size": size}
        context.Process(None, be_rank, None, (theirs, way, options), place, daemon=True).start()
        pipes.append(ours)

    def measure() -> float:
        for pipe in pipes:
            pipe.send(True)
        return max(float(pipe.recv()) for pipe in pipes)

    return measure


def main(options: argparse.Namespace, folder: str) -> None:
    jobs = {way: start_job(way, 2, options, folder) for way in WAYS if way != "state"}
    with mock.patch.dict(os.environ, GLIBC_TUNABLES=PAGE_KEEPING_MALLOC):
        jobs |= {f"tuned {way}": start_job(way, 2, options, folder) for way in ("DDP", "FSDP2")}
    times = dict(zip(jobs, take_turns(list(jobs.values()), options.seconds), strict=True))
    for ours, theirs in (("dp", "DDP"), ("fsdp", "FSDP2")):
        print(
            f"{ours}: {statistics.median(times[ours]) * 1e3:.0f} ms; "
            f"{ratio(times[theirs], times[ours]):.2f} times as fast as {theirs}, and "
            f"{ratio(times[f'tuned {theirs}'], times[ours]):.2f} with a page-keeping malloc; "
            f"{ratio(times[ours], times['apart']):.2f} times as long as ranks that share nothing"
        )
    share = start_job("state", 4, options, folder)()
    print(f"Of 4 ranks, the fullest holds {share:.1%} of the weights, AdamW's state and the EMA")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", default="models", help="where the JOBS are")
    parser.add_argument("--job", default="gpt2")
    parser.add_argument("--seconds", type=float, default=45)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as stores:
        main(parser.parse_args(), stores)
