"""What channels-last activations need from Python to act as ordinary tensors."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch.utils.checkpoint
from torch import Tensor

from stoker import _C, _tree


def checkpoint(run: Callable[..., Any], *inputs: Any) -> Any:
    """torch's, which would hand `run` an input that a later view has made contiguous.

    Other kernels would then serve it, and round differently.
    """
    first = [inputs]

    def run_as_first(*stored: Any) -> Any:
        return run(*(first.pop() if first else _tree.map_tensors(_C.disguised_again, stored)))

    stored = _tree.map_tensors(_C.undisguised, inputs)
    return torch.utils.checkpoint.checkpoint(run_as_first, *stored, use_reentrant=False)


class _Constructor:
    """A descriptor, since Dynamo takes a plain function of `Tensor` for a subclass's property."""

    def __init__(self, method: Callable[..., Tensor]) -> None:
        self._method = method
        functools.update_wrapper(self, method)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Callable[..., Tensor]:
        return self if tensor is None else MethodType(self, tensor)

    def __call__(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if (
            not torch.compiler.is_compiling()
            and isinstance(tensor, Tensor)
            and _C.is_intercepted(tensor)
        ):
            tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return self._method(tensor, *args, **kwargs)


def keep_constructors() -> None:
    """These two take a tensor's highest dispatch key for its device, and so trip over Stoker's."""
    for name in ("new", "new_tensor"):
        setattr(Tensor, name, _Constructor(getattr(Tensor, name)))
