"""What `import stoker` changes in torch's Python, so that Stoker's dispatch keys break nothing."""

import torch
from torch._C import DispatchKey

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
