"""Arithmetic on whole trees. Tensors, arrays and numbers take part, and no other leaves."""

import numbers
from collections.abc import Callable, Iterable, Iterator, MappingView
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from stoker import _C, _tree
from stoker.implicit._quantized import QuantizedArray
from stoker.implicit._value import ArrayValue, materialized, tensors_in, with_values
from stoker.tree._structure import (
    Path,
    leaves_in,
    structure_of,
    tree_map,
    tree_map_with_path,
)


def tree_size(tree: Any) -> int:
    """The number of elements."""
    return _C.tree_size(_operands(tree)[0])


def tree_bytes(tree: Any) -> int:
    """The bytes of the elements; of an implicit value, those of its fields."""

    def stored(leaf: Any) -> Any:
        leaf = with_values(leaf)
        return list(map(stored, tensors_in(leaf))) if isinstance(leaf, ArrayValue) else leaf

    return _C.tree_bytes(_operands(tree_map(stored, tree))[0])


def tree_norm(tree: Any, ord: float = 2) -> Tensor:
    """The norm of all elements as one vector. It is summed in fp64, and differentiable."""
    return _C.tree_norm(_operands(tree, sparse=_sparse_values)[0], ord)


def tree_dot(a: Any, b: Any) -> Tensor:
    """The dot product of all elements as one vector. It is summed in fp64, and differentiable."""
    return _C.tree_dot(*_operands(a, b, sparse=Tensor.to_dense))


def tree_isfinite(tree: Any) -> bool:
    """Whether no element is NaN or infinite."""
    return _C.tree_isfinite(_operands(tree, sparse=_sparse_values)[0])


def tree_equal(a: Any, b: Any, *, rtol: float = 0.0, atol: float = 0.0) -> bool:
    """Whether structures, shapes and dtypes are the same, and values within the tolerances."""
    structure = structure_of(a)
    if not (structure.is_prefix(other := structure_of(b)) and other.is_prefix(structure)):
        return False
    pairs = zip(structure.paths(), leaves_in(structure, a), leaves_in(structure, b), strict=True)
    for path, left, right in pairs:
        _check_leaf(path, left)
        _check_leaf(path, right)
        if _is_array(left) != _is_array(right) or _kind_of(left) != _kind_of(right):
            return False
        is_exact = not (_is_array(left) or isinstance(left, float) or isinstance(right, float))
        if is_exact and left != right:
            return False
    first, second = _operands(a, b, sparse=Tensor.to_dense)
    return _C.tree_equal(first, second, rtol, atol)


def tree_add(a: Any, b: Any, *, alpha: float = 1) -> Any:
    """Compute `a + alpha * b` for each leaf. Shapes are not broadcast."""
    return _combine(lambda x, y: x + (y if alpha == 1 else alpha * y), a, b)


def tree_stack(trees: Iterable[Any], dim: int = 0) -> Any:
    """One tree, with the leaves of all stacked along a new dimension."""
    if not (trees := list(trees)):
        raise ValueError("expected at least one tree, but got none")
    return _combine(lambda *leaves: torch.stack([_as_tensor(x) for x in leaves], dim), *trees)


def tree_zeros_like(tree: Any) -> Any:
    """The same structure, with zeros."""
    return _combine(lambda x: torch.zeros_like(_as_tensor(x)) if _is_array(x) else type(x)(), tree)


def tree_cast(tree: Any, dtype: torch.dtype | str) -> Any:
    """Casts the floating-point tensors, as a `PrecisionHandler` does."""
    if not isinstance(dtype, torch.dtype):
        dtype = _C.Policy(dtype).param_dtype
    if not dtype.is_floating_point:
        raise TypeError(f"tree_cast takes a floating-point dtype, but got {dtype}; use tree_map")
    return tree_map_with_path(lambda path, leaf: _cast(path, leaf, dtype), tree)


def _cast(path: Path, leaf: Any, dtype: torch.dtype) -> Any:
    _check_leaf(path, leaf)
    if not isinstance(leaf, (Tensor, ArrayValue)):
        return leaf
    if leaf.dtype == dtype or not leaf.dtype.is_floating_point:
        return leaf
    value = with_values(leaf)
    if isinstance(value, QuantizedArray) and dtype.itemsize > 1:  # It cannot compute in FP8.
        cast = value._with_dtype(dtype)
        return cast if value is leaf else cast.as_tensor()
    return _C.cast_floats(_as_tensor(leaf), dtype)


def _sparse_values(tensor: Tensor) -> Tensor:
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _check_leaf(path: Path, leaf: Any) -> None:
    """To skip what holds tensors would give a wrong answer that looks right."""
    if _is_array(leaf) or _is_number(leaf):
        return
    held = leaf if isinstance(leaf, (set, frozenset)) else _tree.attributes_of(leaf).values()
    if (
        not path
        or isinstance(leaf, (nn.Module, Iterator, MappingView, SimpleNamespace))
        or any(isinstance(each, (Tensor, ArrayValue, nn.Module)) for each in held)
    ):
        place = f" at '{_name_of(path)}'" if path else ""
        raise TypeError(
            f"the {type(leaf).__name__}{place} is not a tree; give its tensors in a dict or a "
            "list, such as dict(model.named_parameters())"
        )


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
    for leaf in leaves:
        _check_leaf(path, leaf)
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


def _operands(
    *trees: Any, sparse: Callable[[Tensor], Tensor] | None = None
) -> list[list[tuple[str, Tensor | float]]]:
    """Each tree's numeric leaves by their paths, in one order. `sparse` converts sparse ones."""
    structure = structure_of(trees[0])
    operands: list[list[tuple[str, Tensor | float]]] = [[] for _ in trees]
    places = zip(*(leaves_in(structure, tree) for tree in trees), strict=True)
    for path, leaves in zip(structure.paths(), places, strict=True):
        if _takes_part(path, leaves):
            for operand, leaf in zip(operands, leaves, strict=True):
                if sparse and isinstance(leaf, Tensor) and "sparse" in str(leaf.layout):
                    leaf = sparse(leaf)
                operand.append(
                    (_name_of(path), _as_tensor(leaf) if _is_array(leaf) else float(leaf))
                )
    return operands
