"""Measures memory, and the process's CPU memory pool."""

import gc
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch

from stoker import _C

MIB = 2**20


class PoolStats(NamedTuple):
    """The bytes in the memory pool, which CPU tensors come from once Stoker has been used."""

    live_bytes: int
    """What live tensors hold."""
    peak_bytes: int
    """The most that they have held since `reset_pool_peak`."""
    held_bytes: int
    """What the pool has taken from the system, at most."""


def pool_stats() -> PoolStats:
    """What the pool holds now, and the most that tensors have held since `reset_pool_peak`."""
    return PoolStats(*_C.pool_stats())


def reset_pool_peak() -> None:
    """Start the peak again from what tensors hold now."""
    _C.reset_pool_peak()


def _cpu_tensors() -> list[torch.Tensor]:
    """All that Python can see, and their gradients."""
    found = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return found + [each.grad for each in found if each.is_leaf and each.grad is not None]


class MemoryTracker:
    """Measure the memory of all live tensors on `device`, by default the best one present."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        self._native = _C.MemoryTracker(None if device is None else torch.device(device))

    def start(self) -> None:
        """Start measuring. On a GPU, this resets torch's own peak."""
        self._native.start(_cpu_tensors())

    def phase(self, name: str) -> AbstractContextManager[Any]:
        """Begin a phase. It lasts until the next, or in a `with`, until that ends."""
        outer = self._native.present_phase
        self._native.phase(name)
        stack = ExitStack()
        stack.callback(lambda: self._native.phase(outer) if self._native.is_running else None)
        return stack

    def stop(self) -> dict[str, Any]:
        """Stop measuring, and return a dict of `peak_mb`, `delta_mb` and `utilization_pct`.

        Its `phases` has the first two for each phase. Sizes are in MiB.
        """
        peak, delta, capacity, phases = self._native.stop()
        return {
            "peak_mb": peak / MIB,
            "delta_mb": delta / MIB,
            "utilization_pct": 100 * peak / capacity,
            "phases": {
                name: {"peak_mb": most / MIB, "delta_mb": change / MIB}
                for name, most, change in phases
            },
        }
