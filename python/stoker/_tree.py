"""Reaches the tensors inside the containers that batches and outputs come in."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

MAX_DEPTH = 64


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"containers are nested more than {MAX_DEPTH} deep; does one hold itself?")


def map_instances(
    kind: type | tuple[type, ...], change: Callable[[Any], Any], tree: Any, depth: int = 0
) -> Any:
    """Apply `change` to each `kind`, depth first. A container with no change is not rebuilt."""
    if isinstance(tree, kind):
        return change(tree)
    check_depth(depth)
    changed = {}
    for key, entry in entries(tree).items():
        if (new := map_instances(kind, change, entry, depth + 1)) is not entry:
            changed[key] = new
    return rebuilt(tree, changed) if changed else tree


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_instances(Tensor, change, tree)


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


def is_container(tree: Any) -> bool:
    return isinstance(tree, (list, tuple, Mapping)) or dataclasses.is_dataclass(type(tree))


def entries(tree: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, index or name. A dataclass's static fields are left out."""
    if isinstance(tree, PackedSequence):  # Its batch sizes must stay on the CPU.
        return {index: entry for index, entry in enumerate(tree) if index != 1}
    if isinstance(tree, (list, tuple)):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(type(tree)):
        return {
            field.name: getattr(tree, field.name, None)
            for field in dataclasses.fields(tree)
            if not is_static(field)
        }
    return {}


def is_static(field: "dataclasses.Field[Any]") -> bool:
    return not field.metadata.get("pytree_node", True)


def rebuilt(tree: Any, changed: Mapping[Any, Any]) -> Any:
    """A copy of the container, with some of its entries replaced."""
    if isinstance(tree, tuple):
        values = [changed.get(index, entry) for index, entry in enumerate(tree)]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return {**tree, **changed}
    duplicate = copy.copy(tree)
    for key, entry in changed.items():
        if isinstance(duplicate, (list, MutableMapping)):
            duplicate[key] = entry
        else:
            object.__setattr__(duplicate, key, entry)  # The dataclass may be frozen.
    return duplicate
