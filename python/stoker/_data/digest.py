"""Checksums of whatever a loader gives, as evidence that it has given the same twice."""

import sys
import zlib
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from stoker import _C

_PLAIN = (bool, int, float, str, bytes, type(None))
_DEEPEST = 8
_MOST_SAMPLED = 64


def digest_of(value: Any) -> int:
    """Of all that it holds."""
    return _add(value, 0, None, 0)


def sampled_digest(value: Any, before: int) -> int:
    """Carries `before` on over some of what it holds. It is quick enough for every batch."""
    return _add(value, before, _MOST_SAMPLED, 0)


def _add(value: Any, crc: int, most: int | None, depth: int) -> int:
    if isinstance(value, Tensor):
        if most:
            return _C.sampled_checksum(value, crc)
        return zlib.crc32(f"{_C.digest_of(value)}".encode(), _C.sampled_checksum(value, crc))
    if isinstance(value, _PLAIN):
        return zlib.crc32(ascii(value).encode(), crc)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and not value.dtype.hasobject:
        step = value.size // most | 1 if most else 1
        return zlib.crc32(value.reshape(-1)[::step].tobytes(), crc)
    entries = list(islice(_entries(value), most)) if depth < _DEEPEST else []
    if all(type(entry) in _PLAIN for entry in entries):
        return zlib.crc32(ascii(entries).encode(), crc)
    for entry in entries:
        crc = _add(entry, crc, most, depth + 1)
    return crc


def _entries(value: Any) -> Any:
    if isinstance(value, (list, tuple, deque, range)):
        return value
    if not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {})
    # A dict that was made from a set has another order in each process.
    return (value[key] for key in sorted(value, key=str))
