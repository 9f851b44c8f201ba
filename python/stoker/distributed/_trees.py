"""Meshes, and tensor trees on them."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from stoker import _C, _tree
from stoker._C import Mesh
from stoker.distributed._job import join_process_group
from stoker.distributed._specs import PartitionSpec, Replicated, Rules


def create_mesh(
    axis_dims: Sequence[int] | str = (1, -1, 1, 1, 1),
    axis_names: Sequence[str] = ("dp", "fsdp", "ep", "tp", "sp"),
) -> Mesh:
    """Lay out the job's ranks as a device mesh, from sizes and names or text such as `"dp:2,tp:2"`.

    One size may be -1, and takes the remaining ranks. Raises `ValueError` unless the sizes come to
    the number of ranks.
    """
    join_process_group()
    if isinstance(axis_dims, str):
        return _C.parse_mesh(axis_dims)
    return _C.create_mesh(axis_dims, axis_names)


def _as_mesh(mesh: Mesh | str) -> Mesh:
    join_process_group()
    return create_mesh(mesh) if isinstance(mesh, str) else mesh


def _named(tree: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    _tree.check_depth(depth)
    if isinstance(tree, Tensor):
        yield path, tree
    for key, entry in _tree.entries(tree).items():
        yield from _named(entry, f"{path}.{key}" if path else str(key), depth + 1)


def match_partition_rules(rules: Rules, tree: Any) -> Any:
    """Return the tree, or a module's parameters, with a `PartitionSpec` in place of each tensor.

    It is that of the first rule whose regular expression is found in the tensor's dotted path, or
    else `Replicated`.
    """
    tree = dict(tree.named_parameters()) if isinstance(tree, nn.Module) else tree
    texts = [rule if isinstance(rule, str) else rule[1].as_rule(rule[0]) for rule in rules]
    found = iter(_C.match_partition_rules(texts, list(_named(tree))))
    return _tree.map_instances(Tensor, lambda _: PartitionSpec.from_text(next(found) or ""), tree)


def auto_partition_spec(tree: Any, mesh: Mesh | str) -> Any:
    """For a tensor, or each of a tree's, the spec by which "fsdp" would split it as a weight."""
    mesh = _as_mesh(mesh)
    return _tree.map_instances(
        Tensor, lambda each: PartitionSpec.from_text(_C.auto_partition_spec(each.shape, mesh)), tree
    )


def _spec_texts(tree: Any, specs: Any) -> Iterator[str]:
    """A spec stands for all the tensors under its place in the tree."""
    if specs is None or isinstance(specs, PartitionSpec):
        yield from [(specs or Replicated).text()] * len(_tree.tensors_of(tree))
        return
    own, given = _tree.entries(tree), _tree.entries(specs)
    if isinstance(tree, Tensor) or own.keys() != given.keys():
        raise ValueError(f"the specs {specs!r} do not have the structure of the tree")
    for key, entry in own.items():
        if _tree.tensors_of(entry):
            yield from _spec_texts(entry, given[key])


def shard(tree: Any, specs: Any, mesh: Mesh | str) -> Any:
    """Return this rank's shard of each tensor. `specs` is one spec, or a tree of them."""
    return _C.shard(tree, list(_spec_texts(tree, specs)), _as_mesh(mesh))


def gather(tree: Any, specs: Any, mesh: Mesh | str) -> Any:
    """The reverse of `shard`: all-gather each tensor, onto every rank. Every rank must call it."""
    return _C.gather(tree, list(_spec_texts(tree, specs)), _as_mesh(mesh))


def shard_sequence(tree: Any, dim: int = 1) -> Any:
    """In a forward function, this rank's part along `dim` of each tensor that has that dimension.

    For the rest of the forward pass, attention takes its inputs to be such parts, and attends over
    the whole sequence. Without "sp" in the mesh, it is the tree itself.
    """
    return _C.shard_sequence(tree, dim)
