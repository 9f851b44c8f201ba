"""A step on two ranks of one thread each, beside torch's DDP and FSDP2; and what a rank holds."""

import argparse
import importlib
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from turns import ratio, seconds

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


def accelerate(job: Any, mesh: str, ema: stoker.EMA | None = None) -> stoker.Accelerator:
    config = stoker.AcceleratorConfig(dtype="fp32", mesh=mesh, verbose=False)
    optimizer = torch.optim.AdamW(job.model.parameters())
    return stoker.Accelerator(job.model, optimizer, config=config, ema=ema, device="cpu")


def stokers_step(job: Any, mesh: str) -> Step:
    accelerator, batches = accelerate(job, mesh), itertools.cycle(job.batches)
    return lambda: accelerator.step(next(batches), job.loss)


def speed(options: argparse.Namespace) -> str:
    """All take turns in the same processes, so torch has the use of Stoker's memory pool too."""
    steps = {
        "dp": stokers_step(make_job(options), "dp:2"),
        "DDP": torchs_step(make_job(options), is_sharded=False),
        "fsdp": stokers_step(make_job(options), "fsdp:2"),
        "FSDP2": torchs_step(make_job(options), is_sharded=True),
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in itertools.product(range(options.turns + 1), steps):
        dist.barrier()
        times[name].append(seconds(steps[name]))
    return "\n".join(
        f"{ours}: {statistics.median(times[ours][1:]) * 1e3:.0f} ms, "
        f"{ratio(times[theirs][1:], times[ours][1:]):.2f} times as fast as {theirs}"
        for ours, theirs in (("dp", "DDP"), ("fsdp", "FSDP2"))
    )


def state(options: argparse.Namespace) -> str:
    job = make_job(options)
    whole, ema = 4 * stoker.estimate_model_memory(job.model), stoker.EMA(job.model)
    accelerator = accelerate(job, "fsdp:4", ema)
    accelerator.step(job.batches[0], job.loss)
    moments = [each for entry in accelerator.optimizer.state.values() for each in entry.values()]
    held = [*job.model.parameters(), *moments, *ema.state_dict()["averages"].values()]
    share = torch.tensor(sum(each.untyped_storage().nbytes() for each in held) / whole)
    dist.all_reduce(share, dist.ReduceOp.MAX)
    return f"Of 4 ranks, the fullest holds {share:.1%} of the weights, AdamW's state and the EMA"


def be_rank(rank: int, size: int, store: str, case: Any, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    text = case(options)
    if rank == 0:
        print(text, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", default="models", help="where the JOBS are")
    parser.add_argument("--job", default="gpt2")
    parser.add_argument("--turns", type=int, default=12)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for work, ranks in ((speed, 2), (state, 4)):
        with tempfile.TemporaryDirectory() as folder:
            given = (ranks, f"{folder}/store", work, arguments)
            torch.multiprocessing.spawn(be_rank, given, ranks)  # type: ignore[attr-defined]
