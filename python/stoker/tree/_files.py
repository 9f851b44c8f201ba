"""Trees in files, which hold data and never a class."""

import os
from collections.abc import Mapping
from typing import Any

import optree
from torch import Tensor

from stoker import _C, _tree
from stoker._types import StrPath
from stoker.implicit._value import ArrayValue, materialized
from stoker.tree._nodes import NAMESPACE, prepare


def save(tree: Any, path: StrPath) -> None:
    """Writes safetensors, atomically; or as `torch.save`, if the name ends in .pt or .ckpt.

    Tied tensors are stored once. A dataclass is stored as a dict, without its static fields,
    and an implicit tensor as the values that it stands for.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"save takes a tree and then a path, but got a {type(path).__name__}")
    prepare(tree)
    _C.write_state_file(path, _plain(tree))


def load(path: StrPath, like: Any = None) -> Any:
    """Read a saved tree as dicts, lists and tuples on the CPU. No code from the file is run.

    With `like`, a tree of the same structure and shapes, it has that one's classes and devices.
    """
    saved = _C.read_state_file(path)
    if like is None:
        return saved
    prepare(like)
    try:
        return _shaped_like(like, saved, ())
    except ValueError as error:
        raise ValueError(f"'{os.fspath(path)}' {error}") from None


def _one_level(node: Any) -> Any:
    is_leaf = node is None or optree.tree_is_leaf(node, namespace=NAMESPACE)
    return None if is_leaf else optree.tree_flatten_one_level(node, namespace=NAMESPACE)


def _plain(node: Any) -> Any:
    if not (level := _one_level(node)):
        return materialized(node)
    if _tree.is_container(node) and not isinstance(node, (list, tuple)):
        return {key: _plain(entry) for key, entry in _tree.entries(node).items()}
    return (tuple if isinstance(node, tuple) else list)(map(_plain, level.children))


def _shaped_like(like: Any, saved: Any, path: tuple[Any, ...]) -> Any:
    def refuse(found: object, wanted: object) -> ValueError:
        return ValueError(f"has {found} at '{'.'.join(map(str, path))}', and `like` has {wanted}")

    if isinstance(like, (Tensor, ArrayValue)):
        if not isinstance(saved, Tensor) or saved.shape != like.shape:
            raise refuse(getattr(saved, "shape", f"a {type(saved).__name__}"), like.shape)
        return saved if like.is_meta else saved.to(like.device)
    if not (level := _one_level(like)):
        return saved
    if not isinstance(saved, (Mapping, list, tuple)):
        raise refuse(f"a {type(saved).__name__}", f"a {type(like).__name__}")
    entries = _tree.entries(saved)
    keys = level.entries if isinstance(saved, Mapping) else range(len(level.children))
    if entries.keys() != set(keys):
        extra, missing = entries.keys() - keys, set(keys) - entries.keys()
        raise refuse(f"the entries {list(extra)[:8]}", f"{list(missing)[:8]} in their place")
    pairs = zip(keys, level.children, strict=True)
    children = [_shaped_like(child, entries[key], (*path, key)) for key, child in pairs]
    return level.unflatten_func(level.metadata, children)
