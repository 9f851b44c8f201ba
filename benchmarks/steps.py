"""Time a whole training step (forward, backward, clipping, AdamW, EMA) under Stoker and its peers.

  eager     PyTorch's defaults
  tuned     an expert's loop: fused AdamW, channels-last weights, and a malloc that keeps its pages
  compiled  tuned, under torch.compile

Each runs in a process of its own. They take turns, and a speed-up is the median ratio of
neighbouring turns, so that drift of the machine cancels. The limit is the time of the job's
products and direct convolutions at the measured peak, plus the update at the measured bandwidth.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from machine import DEFAULT_PROGRAM, Limits, measure_limits
from models import JOBS, Job
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count
from turns import PAGE_KEEPING_MALLOC, ratio

import stoker

PEERS = ["eager", "tuned", "compiled"]
RATE, EMA_DECAY = 1e-4, 0.999


def stoker_step(job: Job) -> Callable[[Any], object]:
    optimizer = torch.optim.AdamW(job.model.parameters(), RATE)
    config = stoker.AcceleratorConfig(dtype="fp32", verbose=False)
    ema = stoker.EMA(job.model, EMA_DECAY)
    accelerator = stoker.Accelerator(job.model, optimizer, config=config, ema=ema, device="cpu")
    return lambda batch: accelerator.step(batch, job.loss)


def peer_step(job: Job, peer: str) -> Callable[[Any], object]:
    weights: list[torch.Tensor] = list(job.model.parameters())
    if peer != "eager":
        for weight in weights:
            if weight.dim() == 4:
                weight.data = weight.data.clone(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(weights, RATE, fused=peer != "eager")
    averages = [weight.detach().clone() for weight in weights]
    forward = torch.compile(job.loss) if peer == "compiled" else job.loss

    def step(batch: Any) -> None:
        forward(job.model, batch).backward()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0)
            optimizer.step()
            torch._foreach_lerp_(averages, weights, 1 - EMA_DECAY)
        optimizer.zero_grad()

    return step


def kibibytes(entry: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{entry}:")[1].split()[0])


def contend(job_name: str, contender: str, pipe: Connection) -> None:
    """For each duration received, train for that long and send seconds per step and peak MiB."""
    torch.manual_seed(0)
    job = JOBS[job_name]()
    torch.optim.SGD(job.model.parameters())  # The first optimizer imports a good deal.
    resting = kibibytes("VmRSS")
    step = stoker_step(job) if contender == "stoker" else peer_step(job, contender)
    while (duration := pipe.recv()) is not None:
        start, steps = time.perf_counter(), 0
        while steps == 0 or time.perf_counter() - start < duration:
            for batch in job.batches:
                step(batch)
                steps += 1
        pipe.send(((time.perf_counter() - start) / steps, (kibibytes("VmHWM") - resting) / 1024))


@dataclass
class Record:
    warm_up: float = 0
    """What the first pass over the batches took beyond a later one."""
    peak: float = 0
    seconds: list[float] = field(default_factory=list)


def race(job_name: str, contenders: list[str], rounds: int) -> dict[str, Record]:
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, Connection] = {}
    processes = []
    records = {contender: Record() for contender in contenders}

    def turn(contender: str, duration: float) -> float:
        time.sleep(0.2)  # Idle OpenMP threads spin for a while.
        pipes[contender].send(duration)
        seconds, records[contender].peak = pipes[contender].recv()
        return float(seconds)

    for contender in contenders:
        keeps_pages = contender in ("tuned", "compiled")
        os.environ["GLIBC_TUNABLES"] = PAGE_KEEPING_MALLOC if keeps_pages else ""
        pipes[contender], theirs = context.Pipe()
        processes.append(context.Process(target=contend, args=(job_name, contender, theirs)))
        processes[-1].start()
        theirs.close()
        records[contender].warm_up = turn(contender, 0) - turn(contender, 0)
    for _ in range(rounds):
        for contender in contenders:
            records[contender].seconds.append(turn(contender, 0.5))
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()
    return records


def convolution_backward_flops(output: Any, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Each gradient costs what the forward pass does. torch's own formula overlooks groups."""
    return int(conv_flop_count(x, weight, output) * sum(rest[-1][:2]))


def limit_seconds(job: Job, limits: Limits) -> float:
    formulas = {torch.ops.aten.convolution_backward: convolution_backward_flops}
    with (
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        sdpa_kernel(SDPBackend.MATH),
    ):
        for batch in job.batches:
            job.loss(job.model, batch).backward()
    flops: float = counter.get_total_flops() / len(job.batches)
    moved_bytes = 40 * sum(weight.numel() for weight in job.model.parameters())
    return flops / limits.flops + moved_bytes / limits.bytes_per_second


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--limits", type=Path, default=DEFAULT_PROGRAM, help="the limits program")
    arguments = parser.parse_args()

    limits = measure_limits(arguments.limits)
    columns = [
        *(f"over {peer}" for peer in arguments.peers),
        "over fastest",
        f"memory/{arguments.peers[0]}",
    ]
    print(
        f"{'job':10}{'ms':>7}"
        + "".join(f"{column:>15}" for column in columns)
        + "  of limit  warm-up s"
    )
    rows = []
    for name in arguments.jobs:
        *peers, ours = race(name, [*arguments.peers, "stoker"], arguments.rounds).values()
        speedups = [ratio(peer.seconds, ours.seconds) for peer in peers]
        rows.append([*speedups, min(speedups), ours.peak / peers[0].peak])
        job, seconds = JOBS[name](), statistics.median(ours.seconds)
        print(
            f"{name:10}{seconds * 1e3:7.1f}"
            + "".join(f"{value:15.2f}" for value in rows[-1])
            + f"{limit_seconds(job, limits) / seconds:10.0%}"
            + f"{ours.warm_up * len(job.batches):11.2f}",
            flush=True,
        )
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    print(f"{'geometric mean':17}" + "".join(f"{mean:15.2f}" for mean in means))


if __name__ == "__main__":
    main()
