"""Checksums of whatever a loader gives, as evidence that it has given the same twice."""

import sys
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor

from stoker import _C

_PLAIN = (int, float, str, bytes)
_MOST_VALUES = 1_000_000
_MOST_VALUES_SAMPLED = 256
_MOST_ENTRIES_SAMPLED = 32


def digest_of(value: Any) -> int:
    """Of all that it holds."""
    return _checksum(value, 0, is_sampled=False)


def sampled_digest(value: Any, before: int) -> int:
    """Carries `before` on over some of what it holds. It is quick enough for every batch."""
    return _checksum(value, before, is_sampled=True)


def _checksum(root: Any, crc: int, *, is_sampled: bool) -> int:
    numpy = sys.modules.get("numpy")
    values, plain, opened = [root], [], set()
    for value in islice(values, _MOST_VALUES_SAMPLED if is_sampled else _MOST_VALUES):
        if value is None or type(value) in _PLAIN:
            plain.append(value)
        elif isinstance(value, _PLAIN):  # An enum, say, which a checkpoint keeps as its value.
            plain.append(_as_plain(value))
        elif isinstance(value, Tensor):
            crc = _C.sampled_checksum(value, crc)
            plain.append(None if is_sampled else _C.digest_of(value))
        elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
            step = value.size // _MOST_VALUES_SAMPLED | 1 if is_sampled else 1
            if not value.dtype.hasobject:
                crc = zlib.crc32(value.reshape(-1)[::step].tobytes(), crc)
        elif isinstance(value, (list, tuple, deque, range, Mapping)) or id(value) not in opened:
            opened.add(id(value))
            values.extend(islice(_entries(value), _MOST_ENTRIES_SAMPLED if is_sampled else None))
    return zlib.crc32(ascii(plain).encode(), crc)


def _as_plain(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    kind: type = next(kind for kind in _PLAIN if isinstance(value, kind))
    return kind(value)


def _entries(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple, deque, range)):
        return value
    if isinstance(value, (type, ModuleType)):
        return ()
    if not isinstance(value, Mapping):
        value = getattr(value, "__dict__", {})
    # A dict that was made from a set has another order in each process.
    return (value[key] for key in sorted(value, key=str))
