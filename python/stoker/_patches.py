"""What `import stoker` changes in torch's Python, so that Stoker's dispatch keys break nothing."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from stoker import _C

_ATEN = torch.ops.aten
_OPS = (
    *(_ATEN.matmul.default, _ATEN.dropout.default),
    *(_ATEN.lstm.input, _ATEN.lstm.data, _ATEN.gru.input, _ATEN.gru.data),
)
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA, DispatchKey.AutogradPrivateUse1)


def keep_decompositions() -> None:
    """Keeps torch's tracers on the Python forms of ops that Stoker stands in front of.

    A tracer prefers a kernel for one device to a Python decomposition for all. Stoker's would thus
    send it to torch's C++ form, which fixes the sizes. That holds for any torch.compile in the
    process.
    """
    for op in _OPS:
        decomposition = op.py_kernels.get(DispatchKey.CompositeImplicitAutograd)
        for key in _KEYS:
            if decomposition and key not in op.py_kernels:
                op.py_impl(key)(decomposition)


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
