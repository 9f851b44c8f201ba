"""Gathers values from any number of places, and builds configs of them."""

import enum
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING
from typing import Any

from stoker import _C
from stoker.aparser._schema import Option, Section, section_of
from stoker.aparser._values import (
    ConfigError,
    NoneType,
    at_place,
    convert,
    members_of,
    option_name,
    plain,
)


def options_by_key(sections: Sequence[Section]) -> dict[str, Option]:
    """By path, and by each alias beside it."""
    found: dict[str, Option] = {}
    for option in (option for section in sections for option in section.walk()):
        prefix = option.path[: option.path.rfind(".") + 1]
        aliases = (prefix + option_name(alias) for alias in option.aliases)
        for key in (option.path, *(alias for alias in aliases if len(alias) > len(prefix) + 1)):
            if found.setdefault(key, option) is not option:
                raise TypeError(f"two options are called '{key}'; rename one, or nest its config")
    return found


def nearest_key(key: str, known: Sequence[str]) -> str:
    """A key in the wrong section is nearer than one that is spelt alike."""
    name = key.rpartition(".")[2]
    moved = [path for path in known if path.rpartition(".")[2] == name]
    return _C.nearest_name(key[:100], moved or list(known))


class Settings:
    """A later value takes the place of an earlier one."""

    def __init__(self, sections: Sequence[Section], allow_extra_keys: bool = False) -> None:
        self._sections, self._allow_extra_keys = sections, allow_extra_keys
        self._options = options_by_key(sections)
        self._given: dict[str, tuple[Any, str]] = {}

    def read(self, values: Any, place: str) -> None:
        with at_place(place):
            if not isinstance(values, Mapping):
                shown = reprlib.repr(plain(values, str))
                raise ConfigError(f"expected keys with values, but got {shown}")
            self._read(values, place, "", set())

    def give(self, option: Option, value: Any, place: str) -> None:
        value = convert(value, option.hint, option.path, self)
        _check_choices(option, value)
        around = [option.path[:at] for at, letter in enumerate(option.path) if letter == "."]
        for path in (*around, *_paths_in(option)):
            self._given.pop(path, None)
        self._given[option.path] = value, place

    def build(self) -> tuple[Any, ...]:
        return tuple(self._build(section) for section in self._sections)

    def count_known(self, kind: type, values: Mapping[Any, Any]) -> int:
        """How many of the keys are options of the config."""
        return len(options_by_key([section_of(kind)]).keys() & map(option_name, values))

    def read_nested(self, kind: type, values: Mapping[Any, Any], key: str) -> Any:
        settings = Settings([section_of(kind)], self._allow_extra_keys)
        with at_place(f"in '{key}'"):
            settings.read(values, "")
            return settings.build()[0]

    def _read(self, values: Mapping[Any, Any], place: str, prefix: str, seen: set[str]) -> None:
        for name, value in values.items():
            key = prefix + option_name(name)
            if (option := self._options.get(key)) is None:
                if self._allow_extra_keys:
                    continue
                nearest = nearest_key(key, list(self._options))
                raise ConfigError(f"unknown key {prefix + str(name)!r}; did you mean '{nearest}'?")
            if option.path in seen:
                raise ConfigError(f"'{option.path}' is given twice, in two spellings; keep one")
            seen.add(option.path)
            is_optional = NoneType in members_of(option.hint)
            if option.section and isinstance(value, Mapping):
                self._given.pop(option.path, None)
                self._given[f"{option.path}."] = None, place  # It is wanted, even if empty.
                self._read(value, place, f"{option.path}.", seen)
            elif not option.section or is_optional or value is not None:
                self.give(option, value, place)

    def _build(self, section: Section) -> Any:
        given, places, missing = {}, {}, []
        for option in section.options:
            if option.path in self._given:
                given[option.name], places[option.name] = self._given[option.path]
            elif option.section and self._is_wanted(option, option.section):
                given[option.name] = self._build(option.section)
            elif option.default is MISSING:
                missing.append(f"'{option.path}'")
        if missing:
            raise ConfigError(f"{', '.join(missing)} must be given, having no default")
        with at_place(", ".join(sorted(set(places.values()) - {""}))):
            return section.build(given)

    def _is_wanted(self, option: Option, section: Section) -> bool:
        """Whether a nested config is built, and not left at its default."""
        if option.default is MISSING or any(path in self._given for path in _paths_in(option)):
            return True
        return option.default is not None and any(each.is_required for each in section.walk())


def _paths_in(option: Option) -> Iterator[str]:
    """All that may be given inside a nested config. One that ends in a dot marks a section."""
    if option.section:
        yield f"{option.path}."
        for inner in option.section.options:
            yield inner.path
            yield from _paths_in(inner)


def _check_choices(option: Option, value: Any) -> None:
    if not option.choices or value is None or value in option.choices:
        return
    for entry in value if isinstance(value, (list, tuple, set, frozenset)) else [value]:
        inner = entry.value if isinstance(entry, enum.Enum) else entry
        if entry not in option.choices and inner not in option.choices:
            choices = ", ".join(map(str, option.choices))
            raise ConfigError(f"'{option.path}' must be one of {choices}, but got {inner!r}")
