"""How closely memory is predicted, what a budget costs, what a loss needs, and what lengths add."""

import argparse
import hashlib
import importlib
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from machine import kibibytes
from torch import Tensor, nn
from turns import ratio, seconds, take_turns

import stoker

MIB = 2**20
CONFIG = stoker.AcceleratorConfig(dtype="fp32", verbose=False)


def with_rows(batch: Any, rows: int) -> Any:
    def resized(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(rows) % len(tensor)]

    if isinstance(batch, dict):
        return {name: resized(tensor) for name, tensor in batch.items()}
    return [resized(tensor) for tensor in batch]


def predictions(options: argparse.Namespace) -> None:
    jobs = importlib.import_module(options.module).JOBS
    print(f"{'Job':12}{'batch':>6}{'predicted':>12}{'measured':>12}{'error':>8}{'to plan':>10}")
    stoker.MemoryTracker("cpu")  # From here on, the pool counts every tensor.
    errors = []
    for name in options.jobs or jobs:
        for scale in (0.25, 1, 4):
            start = stoker.pool_stats().live_bytes
            job = jobs[name]()
            first = job.batches[0]
            rows = max(round(scale * len(next(iter(_values(first))))), 2)
            batch, job.batches = with_rows(first, rows), []
            del first
            optimizer = torch.optim.AdamW(job.model.parameters())
            stoker.reset_pool_peak()
            plan = stoker.plan(job.model, optimizer, batch, job.loss, config=CONFIG)
            planning = stoker.pool_stats().peak_bytes - start
            accelerator = stoker.Accelerator(job.model, optimizer, config=CONFIG, device="cpu")
            for _ in range(2):
                stoker.reset_pool_peak()
                accelerator.step(batch, job.loss)
            peak = stoker.pool_stats().peak_bytes - start
            errors.append(plan.peak_bytes / peak - 1)
            print(
                f"{name:12}{rows:6}{plan.peak_bytes / MIB:8.1f} MiB{peak / MIB:8.1f} MiB"
                f"{errors[-1]:+8.1%}{planning / peak:10.0%}"
            )
            del job, batch, optimizer, accelerator
    print(f"The largest error is {max(map(abs, errors)):.1%}")


def _values(batch: Any) -> Any:
    return batch.values() if isinstance(batch, dict) else batch


def encoder(width: int, depth: int, rows: int, length: int) -> tuple[nn.Module, list[Tensor]]:
    torch.manual_seed(0)
    options: Any = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))
    return model, list(torch.randint(256, (2, rows, length)))


def loss_of(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def empty_the_cache_of_spills() -> None:
    """Write the spill files out and have the kernel forget them, as it does when RAM is short."""
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "/#" in str(link.readlink()):
                os.fdatasync(int(link.name))
                os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def stepper(model: nn.Module, batch: list[Tensor], way: str, budget: int | None) -> Any:
    optimizer = torch.optim.AdamW(model.parameters())
    if way == "plain":

        def step() -> None:
            loss_of(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step, None
    config = CONFIG.replace(memory_budget=budget)
    accelerator = stoker.Accelerator(model, optimizer, config=config, device="cpu")
    if way != "cold":
        return lambda: accelerator.step(batch, loss_of), accelerator

    def cold_step() -> None:
        with accelerator.scope():
            loss = loss_of(model, batch)
        empty_the_cache_of_spills()
        accelerator.backward(loss, len(batch[0]))
        empty_the_cache_of_spills()
        accelerator.update()
        empty_the_cache_of_spills()

    accelerator.plan_for(batch, loss_of)
    return cold_step, accelerator


def serve(pipe: Connection, shape: tuple[int, ...], way: str, budget: int | None) -> None:
    """Takes a step whenever asked. Growth counts from before the model is built."""
    stepper(*encoder(64, 2, 2, 16), way, 2**30 if budget else None)[0]()
    stoker.empty_cache()
    resident, live = kibibytes("VmRSS"), stoker.pool_stats().live_bytes
    stoker.MemoryTracker("cpu")
    model, batch = encoder(*shape)
    step, accelerator = stepper(model, batch, way, budget)
    Path("/proc/self/clear_refs").write_text("5")  # The model was built whole, and in RAM.
    stoker.reset_pool_peak()
    while pipe.recv():
        pipe.send(seconds(step))
    found = {
        "growth": 1024 * (kibibytes("VmHWM") - resident),
        "peak": stoker.pool_stats().peak_bytes - live,
        "plan": accelerator.plan.reason if budget else "",
        "weights": stoker.estimate_model_memory(model),
    }
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy().tobytes())
    pipe.send({**found, "digest": digest.hexdigest()})


class Process:
    def __init__(self, shape: tuple[int, ...], way: str, budget: int | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, shape, way, budget), daemon=True).start()

    def step(self) -> float:
        self._pipe.send(True)
        return float(self._pipe.recv())

    def finish(self) -> Any:
        self._pipe.send(False)
        return self._pipe.recv()


def compare(shape: tuple[int, ...], budget: int, ways: list[str], duration: float) -> list[float]:
    """Returns each way's median time under the budget."""
    processes = [Process(shape, "stoker"), *(Process(shape, way, budget) for way in ways)]
    free_times, *times = take_turns([process.step for process in processes], duration)
    free, *results = [process.finish() for process in processes]
    print(
        f"  Without a budget: {statistics.median(free_times):.2f} s, {free['peak'] / MIB:.0f} MiB"
    )
    print(f"  {results[0]['plan']}")
    for way, taken, result in zip(ways, times, results, strict=True):
        print(
            f"  {'From a cold cache' if way == 'cold' else 'With it'}: "
            f"{ratio(taken, free_times):.2f} times as long; tensors peak at "
            f"{result['peak'] / MIB:.0f} MiB; resident memory gains {result['growth'] / MIB:.0f} "
            f"MiB, which is the budget and 10% {(result['growth'] - 1.1 * budget) / MIB:+.0f} MiB; "
            f"the weights are {'the same' if result['digest'] == free['digest'] else 'DIFFERENT'}"
        )
    if any(result["digest"] != free["digest"] for result in results):
        raise SystemExit("The budget changed the weights")
    return [statistics.median(taken) for taken in times]


def activations(options: argparse.Namespace) -> None:
    shape = (64, 16, 8, 128) if options.small else (256, 16, 16, 512)
    plain = Process(shape, "plain")
    plain.step()
    plain.step()
    peak = plain.finish()["peak"]
    print(f"Activations dominate: plain PyTorch peaks at {peak / MIB:.0f} MiB; a quarter of that")
    compare(shape, peak // 4, ["stoker"], options.seconds)


def disk_speeds(size: int) -> tuple[float, float]:
    """Bytes a second, written and read in order past the cache."""
    block = os.urandom(8 * MIB)
    count = max(size // len(block), 1)
    with tempfile.TemporaryFile(buffering=0) as file:

        def write() -> None:
            file.seek(0)
            for _ in range(count):
                file.write(block)
            os.fdatasync(file.fileno())

        def read() -> None:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            into = bytearray(len(block))
            while file.readinto(into):
                pass

        times = [(seconds(write), seconds(read)) for _ in range(3)]
    writing, reading = (count * len(block) / min(each) for each in zip(*times, strict=True))
    return writing, reading


def state(options: argparse.Namespace) -> None:
    shape = (192, 8, 2, 16) if options.small else (768, 12, 4, 128)
    with torch.device("meta"):
        weights = sum(each.nbytes for each in encoder(*shape)[0].parameters())
    print(
        f"Weights, gradients and AdamW's state take {4 * weights / MIB:.0f} MiB; a quarter of that"
    )
    _, cold = compare(shape, weights, ["stoker", "cold"], options.seconds)
    writing, reading = disk_speeds(2 * weights)
    # Read: weights for forward and backward, and all four for the update. Written: all four.
    least = 6 * weights / reading + 4 * weights / writing
    print(
        f"  The disk writes {writing / 1e9:.2f} and reads {reading / 1e9:.2f} GB/s, so a cold "
        f"step's traffic alone takes {least:.2f} s; the step takes {cold:.2f} s"
    )


def head_loss_bytes(vocabulary: int, rows: int, width: int) -> int:
    """The peak of a step's tensors beyond the head and its gradient, for a loss written plainly."""
    head = nn.Linear(width, vocabulary, bias=False)
    hidden, labels = (
        torch.randn(rows, width, requires_grad=True),
        torch.randint(vocabulary, (rows,)),
    )
    accelerator = stoker.Accelerator(
        head, stoker.SGD(head.parameters()), None, CONFIG, device="cpu"
    )
    stoker.reset_pool_peak()
    before = stoker.pool_stats().live_bytes
    accelerator.step(
        [hidden, labels], lambda head, batch: F.cross_entropy(head(batch[0]), batch[1])
    )
    return stoker.pool_stats().peak_bytes - before - head.weight.nbytes


def loss(options: argparse.Namespace) -> None:
    rows, width = (64, 16) if options.small else (512, 256)
    print(f"A head of width {width} and cross-entropy, on {rows} rows")
    for vocabulary in [2**15] if options.small else [2**15, 2**18, 2**20]:
        print(
            f"  {vocabulary:9,} words: {head_loss_bytes(vocabulary, rows, width) / MIB:6.1f} MiB "
            f"beyond the head's gradient; the logits would be {4 * rows * vocabulary / MIB:.0f} MiB"
        )


def growth_by_lengths(way: str, shape: tuple[int, ...], steps: int) -> tuple[int, float]:
    """Resident bytes gained after warming up on the longest batch, and the seconds of a step."""
    model, longest = encoder(*shape)
    optimizer = torch.optim.AdamW(model.parameters())
    accelerator = None
    if way == "Stoker":
        config = CONFIG.replace(dtype="bf16")
        accelerator = stoker.Accelerator(model, optimizer, config=config, device="cpu")

    def train(lengths: list[int]) -> None:
        for length in lengths:
            batch = [tokens[:, :length] for tokens in longest]
            if accelerator is not None:
                accelerator.step(batch, loss_of)
                continue
            with torch.autocast("cpu", torch.bfloat16):
                value = loss_of(model, batch)
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    train([shape[-1]] * 10)
    resident = kibibytes("VmRSS")
    taken = seconds(lambda: train(random.Random(0).choices(range(8, shape[-1] + 1), k=steps)))
    return 1024 * (kibibytes("VmRSS") - resident), taken / steps


def lengths(options: argparse.Namespace) -> None:
    shape, steps = ((64, 1, 2, 16), 5) if options.small else ((256, 2, 2, 256), options.steps)
    print(f"A transformer of width {shape[0]} in bf16, for {steps:,} steps of random lengths")
    for way in ("Stoker", "torch"):
        # A process each, since the pool and oneDNN's caches last as long as one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            growth, step = process.submit(growth_by_lengths, way, shape, steps).result()
        print(f"  {way}: resident memory gains {growth / MIB:.0f} MiB; {step * 1e3:.1f} ms a step")


CASES: dict[str, Callable[[argparse.Namespace], None]] = {
    case.__name__: case for case in (predictions, activations, state, loss, lengths)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--module", default="models", help="where the JOBS to predict are")
    parser.add_argument("--jobs", nargs="+")
    parser.add_argument("--seconds", type=float, default=20, help="to take turns for")
    parser.add_argument("--steps", type=int, default=2000, help="of changing lengths")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script")
    arguments = parser.parse_args()
    for case in arguments.cases:
        CASES[case](arguments)
