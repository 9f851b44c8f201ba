"""Mapping over trees, taking them apart and putting them together."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optree

from stoker import _tree
from stoker.tree._nodes import NAMESPACE, IsLeaf, prepare

Path = tuple[Any, ...]


def structure_of(tree: Any, is_leaf: IsLeaf = None) -> optree.PyTreeSpec:
    """The structure of `tree`. None is an empty node."""
    prepare(tree, is_leaf)
    return optree.tree_structure(tree, is_leaf, namespace=NAMESPACE)


def leaves_in(structure: optree.PyTreeSpec, tree: Any) -> list[Any]:
    """What `tree` has in the places of the structure's leaves."""
    try:
        return structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"the trees differ in structure: {str(error)[:500]}") from None


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """List the leaves, depth first, with a dict's keys in sorted order."""
    return leaves_in(structure_of(tree, is_leaf), tree)


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Return `tree` with `fn(leaf, ...)` for each leaf.

    The leaves in the same place of the `rest` are further arguments. A node that `is_leaf` holds
    for is passed whole. Raises `ValueError` if the structures differ.
    """
    return tree_map_with_path(lambda _, *leaves: fn(*leaves), tree, *rest, is_leaf=is_leaf)


def tree_map_with_path(
    fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None
) -> Any:
    """As `tree_map`, with `fn(path, leaf, ...)`. A path is a tuple of keys, indices and names."""
    structure = structure_of(tree, is_leaf)
    columns = [leaves_in(structure, each) for each in (tree, *rest)]
    return structure.unflatten(list(map(fn, structure.paths(), *columns)))


def split(tree: Any, predicate: Callable[[Any], Any] | Any) -> tuple[Any, Any]:
    """The leaves that `predicate` holds for, and the others. Each has None in the other's places.

    A tree of booleans serves as a predicate too.
    """
    if callable(tree) and structure_of(tree).is_leaf():
        raise TypeError(
            f"expected a tree and then a predicate, but got a {type(tree).__name__} first; "
            "swap them, or for a model give dict(model.named_parameters())"
        )
    if callable(predicate):
        mask = tree_map(lambda leaf: bool(predicate(leaf)), tree)
    else:
        mask = tree_map_with_path(_mask_entry, tree, predicate)
    return (
        tree_map(lambda leaf, keep: leaf if keep else None, tree, mask),
        tree_map(lambda leaf, keep: None if keep else leaf, tree, mask),
    )


def _mask_entry(path: Path, leaf: Any, keep: Any) -> bool:
    if _tree.is_container(keep) or isinstance(keep, str):
        raise TypeError(
            f"the predicate has a {type(keep).__name__} at {path}, where the tree has a leaf; "
            "give a function, or a boolean for each leaf"
        )
    return bool(keep)


def tree_filter(tree: Any, predicate: Callable[[Any], Any] | Any) -> Any:
    """`tree`, with None for each leaf that `predicate` does not hold for."""
    return split(tree, predicate)[0]


def merge(tree: Any, *rest: Any) -> Any:
    """The reverse of `split`: in each place, the first leaf that is not None."""
    for each in (tree, *rest):
        prepare(each)
    return _merged((tree, *rest))


def _merged(nodes: tuple[Any, ...]) -> Any:
    """A level at a time, since None may stand for a whole branch of another tree."""
    first, *others = [node for node in nodes if node is not None] or [None]
    if not others:
        return first
    level = optree.tree_structure(first, lambda node: node is not first, namespace=NAMESPACE)
    if level.is_leaf():
        return first
    places = zip(*(leaves_in(level, node) for node in (first, *others)), strict=True)
    return level.unflatten(map(_merged, places))


def flatten_dict(tree: Mapping[Any, Any], sep: str | None = None) -> dict[Any, Any]:
    """Nested mappings as one dict. Its keys are tuples, or with `sep` the keys joined by that."""
    _check_mapping(tree)
    flat: dict[Any, Any] = {}
    for path, value in _items(tree, ()):
        key = path if sep is None else sep.join(map(str, path))
        if key in flat:
            raise ValueError(f"two entries flatten to {key!r}; choose another sep")
        flat[key] = value
    return flat


def unflatten_dict(flat: Mapping[Any, Any], sep: str | None = None) -> dict[Any, Any]:
    """The reverse of `flatten_dict`."""
    _check_mapping(flat)
    branches: dict[Path, dict[Any, Any]] = {(): {}}
    for key, value in flat.items():
        if not isinstance(key, tuple if sep is None else str) or key == ():
            raise TypeError(f"keys must be tuples, or texts if sep is given, but got {key!r}")
        path = tuple(str(key).split(sep) if sep else key)
        _tree.check_depth(len(path))
        for length in range(1, len(path) + 1):
            start, is_leaf = path[:length], length == len(path)
            if start in branches and not is_leaf:
                continue
            parent = branches[start[:-1]]
            if start[-1] in parent:
                raise ValueError(f"{start} is both a key and the start of another; rename one")
            parent[start[-1]] = value if is_leaf else branches.setdefault(start, {})
    return branches[()]


def _check_mapping(value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a mapping, but got a {type(value).__name__}")


def _items(tree: Mapping[Any, Any], path: Path) -> Iterator[tuple[Path, Any]]:
    _tree.check_depth(len(path) + 1)
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _items(value, (*path, key))
        else:
            yield (*path, key), value
