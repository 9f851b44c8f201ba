"""Pins batches for a GPU, without refusing any that the user's own loader would have given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from stoker import _tree


def _pinned_if_possible(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.requires_grad:
        return tensor
    is_dense = tensor.is_contiguous() or torch._debug_has_internal_overlap(tensor) == 0
    return tensor.pin_memory() if is_dense else tensor


@dataclass
class _Unpinned:
    """torch pins whatever has this method by calling it."""

    batch: Any

    def pin_memory(self) -> Any:
        return _tree.map_tensors(_pinned_if_possible, self.batch)


@dataclass
class _Collating:
    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> _Unpinned:
        return _Unpinned(self.collate(samples))


def pinned(batch: Any, loader: DataLoader[Any]) -> Any:
    return pin_memory(batch if loader.pin_memory else _Unpinned(batch))


def options(
    loader: DataLoader[Any], collate: Callable[[Any], Any], *, pins: bool
) -> dict[str, Any]:
    """For a DataLoader that stands in for the user's."""
    is_unasked = pins and not loader.pin_memory
    return {"pin_memory": pins, "collate_fn": _Collating(collate) if is_unasked else collate}
