"""Finds the fastest BLAS that an expert could give torch.

As a program, it runs the command in its arguments with that BLAS, or else times the one it has.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import torch
from machine import BUILD, cpu_info
from turns import seconds

INTEL_PATH = BUILD / "benchmarks" / "libmkl_intel_path.so"
SIZE = 1024


@dataclass(frozen=True)
class Blas:
    name: str
    environment: dict[str, str]


def name_of_blas() -> str:
    return str(re.findall(r"BLAS_INFO=(\w+)", torch.__config__.show())[0]).upper()


def gigaflops(environment: dict[str, str]) -> float:
    """In a new process, since MKL chooses its path once."""
    return float(subprocess.check_output([sys.executable, __file__], env=os.environ | environment))


def fastest_blas() -> Blas:
    """On other makers' CPUs, MKL's path for Intel's may be far faster than its own, or slower."""
    if not torch.backends.mkl.is_available() or cpu_info("vendor_id") == "GenuineIntel":
        return Blas(name_of_blas(), {})
    preload = {"LD_PRELOAD": str(INTEL_PATH.resolve(strict=True))}
    own, intels = gigaflops({}), gigaflops(preload)
    rates = f"{intels:.0f} GFLOP/s on its Intel path, {own:.0f} on its own"
    if intels > own:
        return Blas(f"MKL on its Intel path ({rates})", preload)
    return Blas(f"MKL on its own path ({rates})", {})


if __name__ == "__main__":
    if command := sys.argv[1:]:
        blas = fastest_blas()
        print(f"torch's BLAS is {blas.name}", flush=True)
        os.execvpe(command[0], command, os.environ | blas.environment)
    matmul = partial(torch.mm, *torch.randn(2, SIZE, SIZE))
    print(2 * SIZE**3 / min(seconds(matmul) for _ in range(40)) / 1e9)
