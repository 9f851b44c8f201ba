"""The process's CPU memory pool."""

from typing import NamedTuple

import torch

from stoker import _C


class PoolStats(NamedTuple):
    """Counts of the CPU tensors that were made since Stoker's first use."""

    live_bytes: int
    peak_bytes: int
    held_bytes: int
    """What the pool has taken from the system, at most."""


def pool_stats() -> PoolStats:
    """What the pool holds now, and the most that tensors have held since `reset_pool_peak`."""
    return PoolStats(*_C.pool_stats())


def reset_pool_peak() -> None:
    """Start the peak again from what tensors hold now."""
    _C.reset_pool_peak()


def empty_cache() -> None:
    """Give memory that no tensor uses back to the system, on the CPU and on any GPU."""
    _C.release_free_pages()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
