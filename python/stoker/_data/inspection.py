"""What can be told about a user's loader, sampler or data set by looking at it."""

import inspect
import io
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeGuard

from torch import Tensor
from torch.utils.data import DataLoader

from stoker import _random

_MOST_MEMBERS = 2000
_LONGEST_CONTAINER = 32
_DEEPEST = 8
_HANDLE_MODULES = {"h5py", "lmdb", "socket", "sqlite3"}


def is_plain_loader(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether it is gone through as torch's own class is, whatever else a subclass adds."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), method) is getattr(DataLoader, method)
        for method in ("__iter__", "_get_iterator")
    )


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def samplers_of(loader: object) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = [batches, getattr(batches, "sampler", None), getattr(loader, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def tell_epoch(listeners: list[Any], epoch: int) -> None:
    """A negative epoch is a pass that is not training's."""
    for listener in listeners:
        if epoch >= 0 and callable(getattr(listener, "set_epoch", None)):
            listener.set_epoch(epoch)


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) > _LONGEST_CONTAINER:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if inspect.ismethod(value):
        return {"self": value.__self__}
    is_opaque = isinstance(value, (type, Tensor)) or inspect.ismodule(value)
    return {} if is_opaque else getattr(value, "__dict__", {})


def members(root: object) -> Iterator[tuple[str, Any]]:
    """What `root` holds, nearest first, by paths. Long lists are taken for data and passed over."""
    waiting, opened = deque([("", root, 0)]), set()
    for _ in range(_MOST_MEMBERS):
        if not waiting:
            return
        path, value, depth = waiting.popleft()
        yield path, value
        if depth < _DEEPEST and id(value) not in opened:
            opened.add(id(value))
            children = _children(value).items()
            waiting.extend(
                (f"{path}.{key}", child, depth + 1) for key, child in children if key != "_iterator"
            )


def generators_in(root: object) -> dict[str, Any]:
    """Each once, under its shortest path."""
    found: dict[int, tuple[str, Any]] = {}
    for path, value in members(root):
        if _random.is_own_generator(value):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def can_be_forked(dataset: object) -> bool:
    """False if it holds what a copy in a child process would share, or could not use."""
    return not any(
        isinstance(value, io.IOBase)
        or type(value).__module__.partition(".")[0] in _HANDLE_MODULES
        or (isinstance(value, Tensor) and (not value.is_cpu or value.requires_grad))
        for _, value in members(dataset)
    )
