"""Turns what a file or a flag gives into a value of a field's type."""

import collections.abc
import contextlib
import dataclasses
import enum
import numbers
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol

import torch

from stoker import _C, _tree

NoneType = type(None)

_SEQUENCES: dict[Any, type] = {
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    collections.abc.Sequence: list,
    collections.abc.Iterable: list,
}
_MAPPINGS = (dict, Mapping)
_NONES = ("None", "null")  # Where text would serve too, "none" is text.
_LETTERS = {"t": True, "y": True, "f": False, "n": False}
_WORDING = {bool: "true or false", int: "an integer", float: "a number", str: "text"}


class ConfigError(ValueError):
    """A flag, a key or a file is wrong. The message says which, and where."""


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """Puts `place` before the message of any error in the input."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}" if place else str(error)) from None


@contextlib.contextmanager
def as_config_error() -> Iterator[None]:
    """Around code that is shared with the rest of Stoker, and refuses input in its own way."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConfigError(str(error)) from None


class Text(str):
    """A word of a command line, or an unquoted one in YAML. The field's type says what it means,
    so that `3e-4` can be a number, and `no` or `1.10` can be text."""


class Words(list[Text]):
    """All that follows a flag."""


class Mismatch(Exception):
    """The value is not of the type."""


@dataclasses.dataclass(frozen=True)
class Custom:
    """In the place of a type: `read(value, key)` gives the value, or raises."""

    wording: str
    read: Callable[[Any, str], Any]
    is_switch: bool = False


class ConfigReader(Protocol):
    """Reads a config within a union, a list or a mapping, where it has no flags of its own."""

    def count_known(self, kind: type, values: Mapping[Any, Any]) -> int: ...
    def read_nested(self, kind: type, values: Mapping[Any, Any], key: str) -> Any: ...


def is_config(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_native_config(kind))


def is_native_config(kind: type) -> bool:
    return type(kind) is type(_C.AcceleratorConfig) and hasattr(kind, "from_dict")


def option_name(spelling: object) -> str:
    """A key or a flag in lower case, with "_" for "-"."""
    return _C.option_name(str(spelling).lstrip("-").encode(errors="replace").decode())


def members_of(hint: Any) -> tuple[Any, ...]:
    """The types in a union, or the type alone."""
    hint = getattr(hint, "__supertype__", hint)
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return typing.get_args(hint)
    return (hint,)


def origin_of(hint: Any) -> Any:
    return typing.get_origin(hint) or hint


def is_switch(hint: Any) -> bool:
    return bool in members_of(hint) or (isinstance(hint, Custom) and hint.is_switch)


def takes_several(hint: Any) -> bool:
    is_open = hint is Any or isinstance(hint, Custom)
    return is_open or any(origin_of(member) in _SEQUENCES for member in members_of(hint))


def choices_of(hint: Any) -> dict[str, Any]:
    """A Literal's or an Enum's values, by each of their spellings."""
    if typing.get_origin(hint) is Literal:
        return {str(choice): choice for choice in typing.get_args(hint)}
    if isinstance(hint, enum.EnumMeta):
        members: Mapping[str, Any] = hint.__members__
        return {**members, **{str(member.value): member for member in members.values()}}
    return {}


def describe(hint: Any) -> str:
    if len(members := members_of(hint)) > 1:
        return " or ".join(map(describe, members))
    if choices := choices_of(hint := members[0]):
        return "one of " + ", ".join({choice: name for name, choice in choices.items()}.values())
    if isinstance(hint, Custom):
        return hint.wording
    if origin_of(hint) in _SEQUENCES:
        entries = typing.get_args(hint)
        if origin_of(hint) is tuple and entries and ... not in entries:
            return f"a list of {len(entries)}"
        return "a list"
    if origin_of(hint) in _MAPPINGS:
        return "a mapping"
    return "None" if hint is NoneType else _WORDING.get(hint, f"a {origin_of(hint).__name__}")


def convert(value: Any, hint: Any, key: str, reader: ConfigReader) -> Any:
    """Raises ConfigError, with the `key`, if the value is of another type."""
    for reading in _readings(value):
        errors = []
        for member in _candidates(hint, reading, reader):
            try:
                return _convert(reading, member, key, reader)
            except (Mismatch, OverflowError):
                pass
            except ConfigError as error:  # An entry is wrong, but may suit the next member.
                errors.append(str(error))
        if errors:
            raise ConfigError("; or ".join(dict.fromkeys(errors)))
    shown = value[0] if isinstance(value, Words) and len(value) == 1 else value
    message = f"'{key}' must be {describe(hint)}, but got {reprlib.repr(plain(shown, str))}"
    if type(shown) is str and not isinstance(guess(Text(shown)), str):
        message += "; write it without quotes"
    raise ConfigError(message)


def guess(text: Text) -> Any:
    """What a word means to Stoker's own configs."""
    return _C.option_from_text(text) if text.isascii() else str(text)


def untyped(text: Text) -> Any:
    """What a word means where no type says: as in YAML, but `3e-4` and `None` are not text."""
    if text in _NONES:
        return None
    if text.lower() in ("true", "yes", "on", "false", "no", "off"):
        return switch_of(text)
    if re.match(r"[-+]?\.?\d|[-+]?\.(inf|nan)$", text, re.IGNORECASE):
        number = _read_text(text, float)
        return str(text) if isinstance(number, str) else number
    return str(text)


def switch_of(text: Text) -> bool | None:
    return _LETTERS.get(text.lower(), _C.switch_from_text(text)) if text.isascii() else None


def plain(value: Any, read_text: Callable[[Text], Any] = guess, depth: int = 0) -> Any:
    """`value` without a Text in it."""
    _tree.check_depth(depth)
    if isinstance(value, dict):
        return {plain(key, str): plain(each, read_text, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [plain(entry, read_text, depth + 1) for entry in value]
    return read_text(value) if isinstance(value, Text) else value


def _readings(value: Any) -> Iterator[Any]:
    """One word after a flag may be JSON, a value by itself, or a list of one."""
    if isinstance(value, Words) and len(value) == 1:
        if value[0].startswith(("[", "{")):
            with contextlib.suppress(ValueError):
                yield _C.parse_config(value[0])
        yield value[0]
    yield value


def _candidates(hint: Any, value: Any, reader: ConfigReader) -> list[Any]:
    """The members of a union that may take the value, in the order to try them."""
    members = list(members_of(hint))
    if str in members and isinstance(value, Text) and value not in _NONES:
        members = [member for member in members if member is not NoneType]
    configs = list(filter(is_config, members))
    if len(configs) > 1 and isinstance(value, Mapping):
        # Where extra keys are allowed, any of them would take any mapping.
        counts = {kind: reader.count_known(kind, value) for kind in configs}
        worse = [kind for kind in configs if counts[kind] < max(counts.values())]
        members = [member for member in members if member not in worse]
    return sorted(members, key=lambda member: _rank(member, value))


def _rank(member: Any, value: Any) -> int:
    """A union's more specific types go first, since nearly anything is text."""
    if choices_of(member) or member is NoneType:
        return int(member is NoneType)
    natural = guess(value) if isinstance(value, Text) else value
    if member is type(natural) and not isinstance(value if member is str else None, Text):
        return 2
    return 4 if member is str else 3


def _convert(value: Any, hint: Any, key: str, reader: ConfigReader) -> Any:
    if isinstance(hint, Custom):
        return hint.read(value, key)
    if hint in (Any, object):
        return plain(value, untyped)
    if choices := choices_of(hint):
        return _choose(value, choices)
    if origin_of(hint) in _SEQUENCES:
        return _sequence(value, hint, key, reader)
    if origin_of(hint) in _MAPPINGS:
        return _mapping(value, hint, key, reader)
    if hint in (NoneType, bool, int, float, str):
        return _scalar(value, hint)
    return _instance(value, origin_of(hint), key, reader)


def _scalar(value: Any, kind: type) -> Any:
    if isinstance(value, Text):
        value = _read_text(value, kind)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind is float and is_number:
        return float(value)
    if kind is int and is_number:  # As in 1e4.
        if isinstance(value, numbers.Integral) or (abs(value) < 2**53 and value == int(value)):
            return int(value)
    elif isinstance(value, kind) and kind is not int:
        return value
    raise Mismatch


def _read_text(text: Text, kind: type) -> Any:
    if kind is str or not text.isascii():
        return str(text)
    if kind is bool:
        return switch_of(text)
    if kind is not NoneType:
        for base in (10, 0):
            with contextlib.suppress(ValueError):
                return int(text, base)
    return guess(Text(text.lower().replace(".inf", "inf").replace(".nan", "nan")))  # YAML's.


def _choose(value: Any, choices: dict[str, Any]) -> Any:
    if isinstance(value, str):
        if value in choices:
            return choices[value]
        alike = {choice for name, choice in choices.items() if _is_alike(name, value)}
        if len(alike) == 1:
            return alike.pop()
    for choice in choices.values():
        inner = choice.value if isinstance(choice, enum.Enum) else choice
        with contextlib.suppress(Mismatch):
            if value is choice or _scalar(value, type(inner)) == inner:
                return choice
    raise Mismatch


def _is_alike(first: str, second: str) -> bool:
    return first.lower().replace("-", "_") == second.lower().replace("-", "_")


def _sequence(value: Any, hint: Any, key: str, reader: ConfigReader) -> Any:
    if not isinstance(value, (list, tuple, set, frozenset)):
        raise Mismatch
    # Without a comma it may be an entry, such as [CLS].
    if isinstance(value, Words) and re.fullmatch(r"\[[^][,]*,[^][]*\]", typed := " ".join(value)):
        raise ConfigError(
            f"'{key}' got {reprlib.repr(typed)}, which is not one word of JSON; "
            "write the entries with spaces between them, and no brackets or commas"
        )
    hints = typing.get_args(hint) or (Any,)
    if origin_of(hint) is not tuple or ... in hints or not typing.get_args(hint):
        hints = hints[:1] * len(value)
    if len(hints) != len(value):
        raise Mismatch
    entries = enumerate(zip(value, hints, strict=True))
    return _SEQUENCES[origin_of(hint)](
        convert(*entry, f"{key}[{i}]", reader) for i, entry in entries
    )


def _mapping(value: Any, hint: Any, key: str, reader: ConfigReader) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise Mismatch
    key_hint, value_hint = typing.get_args(hint) or (Any, Any)

    def read_key(name: Any) -> Any:
        if isinstance(name, str) and key_hint is not Any:  # JSON's keys are all quoted.
            return convert(Text(name), key_hint, f"a key of {key}", reader)
        return plain(name, str)

    return {
        read_key(name): convert(v, value_hint, f"{key}.{name}", reader) for name, v in value.items()
    }


def _instance(value: Any, kind: type, key: str, reader: ConfigReader) -> Any:
    """A config from a mapping, or anything else, such as a Path, from its text."""
    if isinstance(value, kind):
        return value
    if is_config(kind):
        if isinstance(value, Mapping):
            return reader.read_nested(kind, value, key)
    elif isinstance(value, (str, os.PathLike)):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return _C.Policy(str(value)).param_dtype if kind is torch.dtype else kind(str(value))
    raise Mismatch
