"""Turns Python's values into the few kinds that the engine stores, and back.

The engine knows None, bools, 64-bit integers, floats, text, tensors, lists, and dicts by text. Any
other value becomes a dict of one entry, whose key begins with "!". Restoring one runs no code from
the file.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

MAX_DEPTH = 40


class Weights(dict[str, Any]):
    """A model's state dictionary, whose tensors the engine needs whole, whatever their class."""


def encode(value: Any, path: str = "state", depth: int = 0) -> Any:
    if value is None or type(value) in (bool, float, str):
        return value
    if isinstance(value, Tensor) and not _wraps_tensors(type(value)):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"{path} is nested more than {MAX_DEPTH} deep; does it hold itself?")

    def each(entries: Any, levels: int = 2) -> list[Any]:
        return [encode(entry, f"{path}[{i}]", depth + levels) for i, entry in enumerate(entries)]

    if type(value) is int:
        return value if -(2**63) <= value < 2**63 else {"!int": hex(value)}
    if isinstance(value, Tensor):
        return {"!subclass": each(_flattened(value))}
    if isinstance(value, Weights):
        return {
            key: v
            if isinstance(v, Tensor) and not _wraps_tensors(type(v))
            else encode(v, f"{path}[{key!r}]", depth + 1)
            for key, v in value.items()
        }
    if isinstance(value, Mapping):
        is_counter = isinstance(value, Counter)
        if not is_counter and all(type(key) is str and key[:1] != "!" for key in value):
            return {key: encode(v, f"{path}[{key!r}]", depth + 1) for key, v in value.items()}
        return {"!counter" if is_counter else "!dict": each(map(list, value.items()))}
    if isinstance(value, list):
        return each(value, levels=1)
    if isinstance(value, deque):
        return {"!deque": each([list(value), value.maxlen])}
    if isinstance(value, (tuple, set, frozenset)):
        return {"!tuple" if isinstance(value, tuple) else "!set": each(value)}
    return _encode_leaf(value, path, depth)


def _wraps_tensors(kind: type) -> bool:
    """As a subclass does that keeps an optimizer's moments in 8 bits."""
    return hasattr(kind, "__tensor_flatten__")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _flattened(tensor: Any) -> list[Any]:
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return [_name_of(type(tensor)), inner, context, list(tensor.shape), list(tensor.stride())]


def _unflattened(parts: list[Any]) -> Any:
    """Only as a tensor class that the program has imported by itself."""
    name, inner, context, shape, strides = parts
    kinds: list[Any] = [Tensor]
    while kinds:
        kind = kinds.pop()
        if _name_of(kind) == name and _wraps_tensors(kind):
            return kind.__tensor_unflatten__(inner, context, torch.Size(shape), tuple(strides))
        kinds += kind.__subclasses__()
    raise ValueError(f"the saved state has a tensor of the class {name!r}; import that first")


def _encode_leaf(value: Any, path: str, depth: int) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufc":
        is_array = isinstance(value, numpy.ndarray)
        return {"!array" if is_array else "!scalar": torch.from_numpy(numpy.array(value))}
    for plain in (int, float, str):  # An enum, say.
        if isinstance(value, plain):
            return encode(str.__str__(value) if plain is str else plain(value), path, depth)
    if isinstance(value, bytes):
        return {"!bytes": value.hex()}
    if isinstance(value, (torch.dtype, torch.device)):
        return {f"!{type(value).__name__}": str(value).removeprefix("torch.")}
    if isinstance(value, PurePath):
        return {"!path": str(value)}
    raise TypeError(
        f"cannot save {path}, which is a {type(value).__name__}; a state dict may hold tensors, "
        "numpy arrays, numbers, text and bytes, in dicts, lists, tuples, sets and deques"
    )


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the saved state names an unknown dtype, {name!r}")
    return dtype


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "!array": lambda tensor: tensor.numpy(),
    "!bytes": bytes.fromhex,
    "!counter": lambda pairs: Counter(dict(pairs)),
    "!deque": lambda parts: deque(*parts),
    "!device": torch.device,
    "!dict": dict,
    "!dtype": _dtype_named,
    "!int": lambda digits: int(digits, 16),
    "!path": Path,
    "!scalar": lambda tensor: tensor.numpy()[()],
    "!set": set,
    "!subclass": _unflattened,
    "!tuple": tuple,
}


def decode(state: Any) -> Any:
    if isinstance(state, list):
        return [decode(entry) for entry in state]
    if not isinstance(state, dict):
        return state
    decoded = {key: decode(entry) for key, entry in state.items()}
    if len(decoded) == 1 and (tag := next(iter(decoded))) in _DECODERS:
        return _DECODERS[tag](decoded[tag])
    return decoded
