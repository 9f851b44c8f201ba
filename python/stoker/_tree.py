"""Reaches the tensors inside the containers that batches and outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

MAX_DEPTH = 64


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any, depth: int = 0) -> Any:
    """Apply `change` to each tensor, depth first. A container with no change is not rebuilt."""
    if isinstance(tree, Tensor):
        return change(tree)
    if depth > MAX_DEPTH:
        raise ValueError(f"containers are nested more than {MAX_DEPTH} deep; does one hold itself?")
    entries = _entries(tree)
    changed = {}
    for key, entry in entries.items():
        if (new := map_tensors(change, entry, depth + 1)) is not entry:
            changed[key] = new
    return _rebuilt(tree, entries, changed) if changed else tree


def tensors_of(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def with_tensors(tree: Any, tensors: list[Tensor]) -> Any:
    """`tree`, with its tensors replaced in the order of `tensors_of`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def _entries(tree: Any) -> Mapping[Any, Any]:
    if isinstance(tree, PackedSequence):  # Its batch sizes must stay on the CPU.
        return {index: entry for index, entry in enumerate(tree) if index != 1}
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return {}


def _rebuilt(tree: Any, entries: Mapping[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple):
        values = [changed.get(index, entry) for index, entry in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return {**entries, **changed}
    rebuilt = copy.copy(tree)
    for key, entry in changed.items():
        if isinstance(rebuilt, (list, MutableMapping)):
            rebuilt[key] = entry
        else:
            object.__setattr__(rebuilt, key, entry)  # The dataclass may be frozen.
    return rebuilt
