"""Registers the containers of `stoker._tree` as optree's pytree nodes, on first use."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import optree
import torch
from torch import Tensor

from stoker import _tree
from stoker.implicit._value import ArrayValue

NAMESPACE = "stoker"
"""The optree namespace of these functions. A class that is registered in it is a tree too."""

Class = TypeVar("Class", bound=type)
IsLeaf = Callable[[Any], bool] | None

_registering = threading.Lock()


def field(*, pytree_node: bool = True, **options: Any) -> Any:
    """`dataclasses.field`. With `pytree_node=False` the value is structure, and not a leaf."""
    metadata = {**(options.pop("metadata", None) or {}), "pytree_node": pytree_node}
    return dataclasses.field(metadata=metadata, **options)


@overload
def auto_pytree(cls: Class, /, **options: Any) -> Class: ...
@overload
def auto_pytree(**options: Any) -> Callable[[Class], Class]: ...
def auto_pytree(cls: Any = None, /, **options: Any) -> Any:
    """Makes a class a dataclass with these options, and so a tree of its annotated fields."""
    if cls is None:
        return lambda cls: auto_pytree(cls, **options)
    if "__dataclass_fields__" not in vars(cls):
        cls = dataclasses.dataclass(cls, **options)
    elif options:
        raise TypeError(f"{cls.__name__} is a dataclass already; give {options} to that decorator")
    if not dataclasses.fields(cls):
        raise TypeError(f"{cls.__name__} has no fields; annotate them in the class: `x: Tensor`")
    _register(cls)
    return cls


def prepare(tree: Any, is_leaf: IsLeaf = None) -> None:
    """Registers the containers in `tree`, and refuses it if it is cyclic or too deep."""
    deepest: dict[int, tuple[int, Any]] = {}

    def visit(node: Any, depth: int) -> None:
        if (
            node is None
            or isinstance(node, (Tensor, int, float, torch.Size))
            or (is_leaf and is_leaf(node))
        ):
            return
        if _tree.is_container(node):
            _register(type(node))
        if not _is_registered(type(node)) or deepest.get(id(node), (-1,))[0] >= depth:
            return
        _tree.check_depth(depth)
        deepest[id(node)] = depth, node  # The node is kept so that no other takes its id.
        for child in _children_of(node):
            visit(child, depth + 1)

    visit(tree, 1)


def _children_of(node: Any) -> Iterable[Any]:
    if type(node) in (dict, list, tuple):  # Far quicker than asking optree.
        return node.values() if type(node) is dict else node
    return optree.tree_flatten_one_level(node, namespace=NAMESPACE).children


def _is_registered(kind: type) -> bool:
    return optree.register_pytree_node.get(kind, namespace=NAMESPACE) is not None


def _register(kind: type[Any]) -> None:
    with _registering:
        # An implicit value is one tensor, even if it is a dataclass.
        if not _is_registered(kind) and not issubclass(kind, ArrayValue):
            optree.register_pytree_node(kind, _flatten, _unflatten, namespace=NAMESPACE)


@dataclasses.dataclass(frozen=True)
class _NodeMetadata:
    """What rebuilds a container from new entries."""

    keys: tuple[Any, ...]
    static: dict[str, Any] = dataclasses.field(hash=False)
    original: Any = dataclasses.field(compare=False, repr=False)


def _flatten(node: Any) -> tuple[list[Any], _NodeMetadata, tuple[Any, ...]]:
    entries = _tree.entries(node)
    is_ordered = isinstance(node, (list, tuple)) or dataclasses.is_dataclass(node)
    keys = tuple(entries if is_ordered else sorted(entries, key=repr))
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    static = {each.name: getattr(node, each.name, None) for each in fields if _tree.is_static(each)}
    return [entries[key] for key in keys], _NodeMetadata(keys, static, node), keys


def _unflatten(metadata: Any, children: Any) -> Any:
    return _tree.rebuilt(metadata.original, dict(zip(metadata.keys, children, strict=True)))
