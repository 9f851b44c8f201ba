"""Arithmetic on whole trees. Tensors, arrays and numbers take part, and no other leaves."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stoker import _C
from stoker.implicit._value import ArrayValue, materialized, tensors_in
from stoker.tree._structure import (
    Path,
    leaves_in,
    structure_of,
    tree_leaves,
    tree_map,
    tree_map_with_path,
)


def tree_size(tree: Any) -> int:
    """The number of elements."""
    return _C.tree_size(_operands(tree)[0])


def tree_bytes(tree: Any) -> int:
    """The bytes of the elements; of an implicit value, those of its fields."""
    stored = [
        tensors_in(leaf) if isinstance(leaf, ArrayValue) else leaf for leaf in tree_leaves(tree)
    ]
    return _C.tree_bytes(_operands(stored)[0])


def tree_norm(tree: Any, ord: float = 2) -> Tensor:
    """The norm of all elements as one vector. It is summed in fp64, and differentiable."""
    return _C.tree_norm(_operands(tree)[0], ord)


def tree_dot(a: Any, b: Any) -> Tensor:
    """The sum of the products of elements. It is summed in fp64, and differentiable."""
    return _C.tree_dot(*_operands(a, b))


def tree_isfinite(tree: Any) -> bool:
    return _C.tree_isfinite(_operands(tree)[0])


def tree_equal(a: Any, b: Any, *, rtol: float = 0.0, atol: float = 0.0) -> bool:
    """Whether structures, shapes and dtypes are the same, and values within the tolerances."""
    structure = structure_of(a)
    if not (structure.is_prefix(other := structure_of(b)) and other.is_prefix(structure)):
        return False
    pairs = zip(leaves_in(structure, a), leaves_in(structure, b), strict=True)
    for left, right in pairs:
        if _is_array(left) != _is_array(right) or _kind_of(left) != _kind_of(right):
            return False
        is_exact = not (_is_array(left) or isinstance(left, float) or isinstance(right, float))
        if is_exact and left != right:
            return False
    first, second = _operands(a, b)
    return _C.tree_equal(first, second, rtol, atol)


def tree_add(a: Any, b: Any, *, alpha: float = 1) -> Any:
    """a + alpha b. Shapes are not broadcast."""
    return _combine(lambda x, y: x + (y if alpha == 1 else alpha * y), a, b)


def tree_stack(trees: Iterable[Any], dim: int = 0) -> Any:
    """One tree, with the leaves of all stacked along a new dimension."""
    if not (trees := list(trees)):
        raise ValueError("expected at least one tree, but got none")
    return _combine(lambda *leaves: torch.stack([_as_tensor(x) for x in leaves], dim), *trees)


def tree_zeros_like(tree: Any) -> Any:
    return _combine(lambda x: torch.zeros_like(_as_tensor(x)) if _is_array(x) else type(x)(), tree)


def tree_cast(tree: Any, dtype: torch.dtype | str) -> Any:
    """Casts the floating-point tensors, as a `PrecisionHandler` does."""
    if not isinstance(dtype, torch.dtype):
        dtype = _C.Policy(dtype).param_dtype
    if not dtype.is_floating_point:
        raise TypeError(f"tree_cast takes a floating-point dtype, but got {dtype}; use tree_map")
    return tree_map(lambda x: _C.cast_float(x, dtype) if isinstance(x, Tensor) else x, tree)


def _is_array(leaf: Any) -> bool:
    is_numpys = hasattr(leaf, "__array_interface__") and leaf.dtype.kind in "biufc"
    return isinstance(leaf, (Tensor, ArrayValue)) or (is_numpys and not _is_number(leaf))


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Real)


def _as_tensor(leaf: Any) -> Tensor:
    tensor: Tensor = materialized(leaf)
    return tensor if isinstance(tensor, Tensor) else torch.tensor(leaf)


def _name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _kind_of(leaf: Any) -> str:
    if _is_array(leaf) or _is_number(leaf):
        return f"the shape {tuple(getattr(leaf, 'shape', ()))}"
    return f"a {type(leaf).__name__}"


def _takes_part(path: Path, leaves: tuple[Any, ...]) -> bool:
    """Whether the leaves in one place are numeric. They must be so alike, in one shape."""
    kinds = [_kind_of(leaf) for leaf in leaves]
    if other := next((kind for kind in kinds if kind != kinds[0]), None):
        raise ValueError(
            f"the trees differ at '{_name_of(path)}': one has {kinds[0]} and another {other}"
        )
    return _is_array(leaves[0]) or _is_number(leaves[0])


def _combine(combine: Callable[..., Any], *trees: Any) -> Any:
    def at_place(path: Path, *leaves: Any) -> Any:
        if _takes_part(path, leaves):
            return combine(*leaves)
        if any(leaf is not leaves[0] and leaf != leaves[0] for leaf in leaves):
            raise ValueError(f"cannot combine {list(leaves)} at '{_name_of(path)}': not numbers")
        return leaves[0]

    return tree_map_with_path(at_place, *trees)


def _operands(*trees: Any) -> list[list[tuple[str, Tensor | float]]]:
    """Each tree's numeric leaves by their paths, in one order."""
    structure = structure_of(trees[0])
    operands: list[list[tuple[str, Tensor | float]]] = [[] for _ in trees]
    places = zip(*(leaves_in(structure, tree) for tree in trees), strict=True)
    for path, leaves in zip(structure.paths(), places, strict=True):
        if _takes_part(path, leaves):
            for operand, leaf in zip(operands, leaves, strict=True):
                operand.append(
                    (_name_of(path), _as_tensor(leaf) if _is_array(leaf) else float(leaf))
                )
    return operands
