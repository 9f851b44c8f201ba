"""Tensors nested in dicts, lists, tuples, dataclasses and Hugging Face's batches and outputs."""

from stoker.tree._files import load, save
from stoker.tree._maths import (
    tree_add,
    tree_bytes,
    tree_cast,
    tree_dot,
    tree_equal,
    tree_isfinite,
    tree_norm,
    tree_size,
    tree_stack,
    tree_zeros_like,
)
from stoker.tree._nodes import NAMESPACE, auto_pytree, field
from stoker.tree._structure import (
    flatten_dict,
    merge,
    split,
    tree_filter,
    tree_leaves,
    tree_map,
    tree_map_with_path,
    unflatten_dict,
)

__all__ = [
    "NAMESPACE",
    "auto_pytree",
    "field",
    "flatten_dict",
    "load",
    "merge",
    "save",
    "split",
    "tree_add",
    "tree_bytes",
    "tree_cast",
    "tree_dot",
    "tree_equal",
    "tree_filter",
    "tree_isfinite",
    "tree_leaves",
    "tree_map",
    "tree_map_with_path",
    "tree_norm",
    "tree_size",
    "tree_stack",
    "tree_zeros_like",
    "unflatten_dict",
]
