"""The limits of the machine that a benchmark runs on."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

import stoker

DEFAULT_PROGRAM = Path(__file__).parents[1] / "build" / "benchmarks" / "limits"


@dataclass(frozen=True)
class Limits:
    flops: float
    bytes_per_second: float


def measure_limits(program: Path) -> Limits:
    """Run the `limits` program on as many threads as torch uses, and print what it finds."""
    threads = torch.get_num_threads()
    output = subprocess.run([program, str(threads)], capture_output=True, text=True, check=True)
    gigaflops, gigabytes = map(float, output.stdout.split())
    print(
        f"torch {torch.__version__}, {threads} threads, on a CPU with {stoker.cpu_variants()[0]}: "
        f"{gigaflops:.0f} GFLOP/s, {gigabytes:.0f} GB/s"
    )
    return Limits(gigaflops * 1e9, gigabytes * 1e9)
