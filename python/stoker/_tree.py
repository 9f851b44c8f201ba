"""Pytrees: the tensors inside the containers that batches and outputs come in.

optree and torch's pytree take any class that is not registered for a leaf, and rebuild every
container. These functions know mappings and dataclasses by their kind, and keep a container that
does not change. `stoker.tree` registers `entries` and `rebuilt` with optree.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import MemberDescriptorType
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


def tensors_of(tree: Any, depth: int = 0) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    check_depth(depth)
    return [tensor for entry in entries(tree).values() for tensor in tensors_of(entry, depth + 1)]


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
    if type(tree) is dict:
        return {**tree, **changed}
    if isinstance(tree, MutableMapping):
        return _rebuilt_mutable(tree, changed)
    if isinstance(tree, Mapping):
        return _rebuilt_immutable(tree, {**tree, **changed})
    duplicate = copy.copy(tree)
    for key, entry in changed.items():
        if isinstance(duplicate, list):
            duplicate[key] = entry
        else:
            object.__setattr__(duplicate, key, entry)  # The dataclass may be frozen.
    return duplicate


def _rebuilt_immutable(tree: Any, wanted: dict[Any, Any]) -> Any:
    """In its own class if that can be made from a dict, and else the dict."""
    with contextlib.suppress(Exception):  # The constructor may take anything, and raise anything.
        made = type(tree)(wanted)
        has_all_state = attributes_of(made).keys() == attributes_of(tree).keys() and all(
            isinstance(value, Mapping) or value is attributes_of(tree)[name]
            for name, value in attributes_of(made).items()
        )
        if has_all_state and all(made[key] is entry for key, entry in wanted.items()):
            return made
    return wanted


def _rebuilt_mutable(tree: Any, changed: Mapping[Any, Any]) -> Any:
    duplicate = _unshared(tree)
    attributes = getattr(duplicate, "__dict__", {})
    for key, entry in changed.items():
        old = tree[key]
        duplicate[key] = entry
        if key in attributes and attributes[key] is old:  # The class mirrors its entries.
            attributes[key] = entry
        if entry is not old and tree[key] is entry:
            tree[key] = old
            raise TypeError(
                f"a copy of a {type(tree).__name__} shares its entries with the original; "
                "give the class a __copy__ that does not, or use a dict"
            )
    return duplicate


def _unshared(tree: Any, depth: int = 0) -> Any:
    """A copy with its own storage: `copy.copy` shares the dict that a mapping wraps."""
    check_depth(depth)
    duplicate = copy.copy(tree)
    if getattr(tree, "__dict__", None) is tree:
        object.__setattr__(duplicate, "__dict__", duplicate)
    elif isinstance(tree, Mapping) and not hasattr(type(tree), "__copy__"):
        for name, value in attributes_of(tree).items():
            is_storage = isinstance(value, (list, MutableMapping)) and value is not tree
            if is_storage and not any(value is entry for entry in tree.values()):
                object.__setattr__(duplicate, name, _unshared(value, depth + 1))
    return duplicate


def attributes_of(holder: Any) -> dict[str, Any]:
    """Those in its `__dict__`, and in the slots that are set."""
    found = dict(getattr(holder, "__dict__", {}))
    for kind in type(holder).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(holder)
    return found
