"""Stoker: a training accelerator for PyTorch."""

from pathlib import Path as _Path

from stoker._version import __version__ as __version__  # First: it checks torch's version.

# isort: split
from stoker._C import (
    AcceleratorConfig,
    Verification,
    cpu_variants,
    format_bytes,
    linear_cross_entropy,
    pin_cpu_variant,
)
from stoker._C import __file__ as _extension
from stoker.accelerator import Accelerator
from stoker.ema import EMA
from stoker.memory import PoolStats, empty_cache, pool_stats, reset_pool_peak
from stoker.report import OpUse, Report
from stoker.verification import verify

cmake_prefix_path: str = str(_Path(_extension).parent)
"""What a CMake project adds to CMAKE_PREFIX_PATH to `find_package(stoker)`."""

__all__ = [
    "EMA",
    "Accelerator",
    "AcceleratorConfig",
    "OpUse",
    "PoolStats",
    "Report",
    "Verification",
    "cmake_prefix_path",
    "cpu_variants",
    "empty_cache",
    "format_bytes",
    "linear_cross_entropy",
    "pin_cpu_variant",
    "pool_stats",
    "reset_pool_peak",
    "verify",
]
