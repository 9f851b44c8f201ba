"""Builds plain data from PyYAML's events. No tag makes an object, and no scalar is given a type."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from stoker._tree import MAX_DEPTH
from stoker.aparser._values import ConfigError, Text

MAX_VALUES = 200_000  # With each alias counted as what it stands for.

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD = "tag:yaml.org,2002:"
# yaml.dump tags a tuple.
_DATA_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_DATA_TAGS.add(_STANDARD + "python/tuple")


def parse_yaml(text: str) -> Any:
    try:
        return _Reader(yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))).document()
    except yaml.MarkedYAMLError as error:
        _fail(error.problem_mark, _cause_of(error, text))
    except yaml.YAMLError as error:
        raise ConfigError(f"invalid YAML: {str(error).splitlines()[0]}") from None


def _cause_of(error: Any, text: str) -> str:
    """PyYAML says what it expected, which for the commonest slips is not what is wrong."""
    at = error.problem_mark.line
    lines = text.split("\n")[max(at - 1, 0) : at + 1]
    if re.match(r" *\t", lines[-1]):
        return "it is indented with a tab; use spaces"
    for line in lines:
        if re.match(r" *[\w.-]+:[^ \t]", line):
            return f"{line[:60]!r} needs a plain space after its colon"
    return f"{error.problem}, in {lines[-1][:60]!r}"


def _fail(mark: Any, cause: str) -> NoReturn:
    place = f"line {mark.line + 1}, column {mark.column + 1}"
    raise ConfigError(f"invalid YAML at {place}: {cause}") from None


@dataclass(frozen=True)
class _Node:
    value: Any
    count: int = 1
    height: int = 0


class _Reader:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._count = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 0).value
                if found is not None and value is not None:
                    _fail(event.start_mark, "a second document starts here; keep one in a file")
                found = found if value is None else value
        return {} if found is None else found

    def _node(self, event: Any, depth: int) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                _fail(event.start_mark, f"*{event.anchor} is not defined above, or holds itself")
            return self._counted(event, self._anchors[event.anchor], depth)
        if event.tag not in (None, "!", *_DATA_TAGS):
            _fail(event.start_mark, f"the tag {event.tag} is not read; write plain values")
        self._anchors.pop(event.anchor, None)
        if isinstance(event, yaml.ScalarEvent):
            node = self._counted(event, _Node(_scalar(event)), depth)
        else:
            node = self._collection(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _counted(self, event: Any, node: _Node, depth: int) -> _Node:
        self._count += node.count
        if depth + node.height > MAX_DEPTH:
            _fail(event.start_mark, f"it is nested more than {MAX_DEPTH} deep")
        if self._count > MAX_VALUES:
            _fail(event.start_mark, f"it stands for more than {MAX_VALUES} values")
        return node

    def _collection(self, start: Any, depth: int) -> _Node:
        self._counted(start, _Node(None, height=1), depth)
        marks, nodes = [], []
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                break
            marks.append(event.start_mark)
            nodes.append(self._node(event, depth + 1))
        values = [node.value for node in nodes]
        return _Node(
            values if isinstance(start, yaml.SequenceStartEvent) else _mapping(values, marks),
            1 + sum(node.count for node in nodes),
            1 + max((node.height for node in nodes), default=0),
        )


def _scalar(event: Any) -> Any:
    if event.tag == _STANDARD + "str" or (event.style and not event.tag):
        return str(event.value)
    return None if event.value in _NULLS else Text(event.value)


def _mapping(entries: list[Any], marks: list[Any]) -> dict[Any, Any]:
    own: dict[Any, Any] = {}
    merged: dict[Any, Any] = {}
    for key, value, mark in zip(entries[::2], entries[1::2], marks[::2], strict=True):
        if not isinstance(key, str):
            _fail(mark, "a key must be a word")
        if key in own:
            _fail(mark, f"the key '{key}' is given twice")
        if key != "<<" or not isinstance(key, Text):
            own[key] = value
            continue
        for other in value if isinstance(value, list) else [value]:
            if not isinstance(other, dict):
                _fail(mark, "<< takes a mapping or a list of them")
            merged = other | merged
    return merged | own
