"""What can be told about a user's loader, sampler or data set by looking at it."""

import functools
import inspect
import io
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from stoker import _random

_MOST_MEMBERS = 2000
_LONGEST_CONTAINER = 32
_DEEPEST = 8
_HANDLE_MODULES = {"h5py", "lmdb", "socket", "sqlite3"}

Path = tuple[Any, ...]
"""The attributes, keys and indices that lead to a member."""


def is_plain_loader(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether it is gone through as torch's own class is, whatever else a subclass adds."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), method) is getattr(DataLoader, method)
        for method in ("__iter__", "_get_iterator")
    )


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def samplers_of(loader: object) -> list[Any]:
    batches, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    found = [batches, getattr(batches, "sampler", None), sampler]
    if isinstance(sampler, BatchSampler):  # For a data set that takes a batch of indices at once.
        found.append(getattr(sampler, "sampler", None))
    for shard in (batches, sampler):  # Accelerate's takes one rank's share of another.
        whole = getattr(shard, "batch_sampler", None)
        found += [whole, getattr(whole, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) > _LONGEST_CONTAINER:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if inspect.ismethod(value):
        return {"self": value.__self__}
    is_opaque = isinstance(value, (type, Tensor)) or inspect.ismodule(value)
    return {} if is_opaque else getattr(value, "__dict__", {})


def members(root: object) -> Iterator[tuple[Path, Any]]:
    """What `root` holds, nearest first. Long lists are taken for data and passed over."""
    waiting: deque[tuple[Path, Any]] = deque([((), root)])
    opened = set()
    for _ in range(_MOST_MEMBERS):
        if not waiting:
            return
        path, value = waiting.popleft()
        yield path, value
        if len(path) < _DEEPEST and id(value) not in opened:
            opened.add(id(value))
            children = _children(value).items()
            waiting.extend(((*path, key), child) for key, child in children if key != "_iterator")


def paths_of_generators(root: object) -> list[Path]:
    """The shortest of each. One that this misses is found out when a run resumes."""
    found: dict[int, Path] = {}
    for path, value in members(root):
        if _random.is_own_generator(value):
            found.setdefault(id(value), path)
    return list(found.values())


def generators_at(root: object, paths: list[Path]) -> dict[str, Any]:
    found = {}
    for path in paths:
        value = functools.reduce(lambda holder, key: _children(holder).get(key), path, root)
        if _random.is_own_generator(value):
            found["".join(f".{key}" for key in path)] = value
    return found


def generators_in(root: object) -> dict[str, Any]:
    return generators_at(root, paths_of_generators(root))


def can_be_forked(dataset: object) -> bool:
    """False if it holds what a copy in a child process would share, or could not use."""
    return not any(
        isinstance(value, io.IOBase)
        or type(value).__module__.partition(".")[0] in _HANDLE_MODULES
        or (isinstance(value, Tensor) and (not value.is_cpu or value.requires_grad))
        for _, value in members(dataset)
    )
