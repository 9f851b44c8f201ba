"""The parser: argparse reads the flags, and `Settings` joins them with the files."""

import argparse
import enum
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING
from typing import Any, NoReturn

from stoker._types import StrPath
from stoker.aparser._files import EDGE, read_config, read_json, read_yaml, words_in
from stoker.aparser._schema import Option, section_of
from stoker.aparser._settings import Settings, nearest_key, options_by_key
from stoker.aparser._values import (
    ConfigError,
    Text,
    Words,
    at_place,
    choices_of,
    is_config,
    is_switch,
    members_of,
    option_name,
    takes_several,
)

_GIVEN, _FILES = "stoker flags", "stoker files"  # In argparse's namespace.
_COMMAND_LINE = "the command line"


class DataClassArgumentParser(argparse.ArgumentParser):
    """Fills dataclasses and Stoker's configs. Each way to parse returns a tuple with one of each.

    Wrong input raises `ConfigError`. `config_flag` names JSON or YAML files on the command line,
    unless a field has that flag. Other `options` are those of `argparse.ArgumentParser`.
    """

    def __init__(
        self,
        dataclass_or_list: type | Iterable[type],
        *,
        config_flag: str | None = "--config",
        **options: Any,
    ) -> None:
        kinds = (
            list(dataclass_or_list)
            if isinstance(dataclass_or_list, Iterable)
            else [dataclass_or_list]
        )
        for kind in kinds:
            if not is_config(kind):
                raise TypeError(
                    f"expected a dataclass or one of Stoker's configs, but got {kind!r}"
                )
        options.setdefault("usage", "%(prog)s [flags]")
        options.setdefault("allow_abbrev", False)
        options.setdefault("epilog", "Flags may have _ for -. @FILE reads more from a file.")
        super().__init__(**options)
        # argparse would take -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")
        self._sections = [section_of(kind) for kind in kinds]
        self._flags: dict[str, str] = {}  # By plain spelling, the one that argparse knows.
        by_key = options_by_key(self._sections)
        fields = [option for option in dict.fromkeys(by_key.values()) if not option.section]
        if config_flag and option_name(config_flag) not in by_key:
            self._flags[option_name(config_flag)] = config_flag
            self.add_argument(
                config_flag,
                action="append",
                dest=_FILES,
                metavar="FILE",
                help="a JSON or YAML file of options, which flags override",
            )
        self.add_argument(
            EDGE, action="store_true", dest=EDGE, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )
        for option in fields:
            self._add_option(option, by_key)

    def parse_args_into_dataclasses(
        self,
        args: Sequence[str] | None = None,
        return_remaining_strings: bool = False,
        *,
        config_files: Iterable[StrPath] = (),
        args_filename: StrPath | None = None,
    ) -> tuple[Any, ...]:
        """Reads `args`, by default the command line's.

        From weakest to strongest: defaults, `config_files`, the files that `--config` names,
        `args_filename`, each `@FILE`, and the other flags. After the configs come a namespace, if
        `add_argument` has added to the parser, and the unknown arguments, if those are asked for.
        """
        if isinstance(args, str) or isinstance(config_files, (str, os.PathLike)):
            raise TypeError("args and config_files must be lists, and not one text or path")
        words = _with_argument_files(sys.argv[1:] if args is None else args, args_filename)
        spelt = [self._respelt(word) for word, _ in words]
        places = {
            word.partition("=")[0]: place for word, (_, place) in zip(spelt, words, strict=True)
        }
        namespace, unknown = super().parse_known_args(spelt)
        vars(namespace).pop(EDGE, None)
        if unknown and not return_remaining_strings:
            with at_place(places.get(unknown[0].partition("=")[0], "")):
                self._refuse(unknown[0].partition("=")[0])

        settings = Settings(self._sections)
        for file in (*config_files, *(vars(namespace).pop(_FILES, None) or ())):
            _read_into(settings, file, read_config)
        for option, value, flag in vars(namespace).pop(_GIVEN, ()):
            with at_place(place := places.get(flag, _COMMAND_LINE)):
                settings.give(option, value, place)
        extras = [namespace] if vars(namespace) else []
        return *settings.build(), *extras, *([unknown] if return_remaining_strings else [])

    def parse_dict(
        self, args: Mapping[str, Any], allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """Read a mapping of fields to values. An unknown key raises, unless `allow_extra_keys`."""
        settings = Settings(self._sections, allow_extra_keys)
        settings.read(args, "")
        return settings.build()

    def parse_json_file(
        self, json_file: StrPath, allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """Read a JSON file, as `parse_dict` reads a mapping."""
        return self._parse_file(json_file, read_json, allow_extra_keys)

    def parse_yaml_file(
        self, yaml_file: StrPath, allow_extra_keys: bool = False
    ) -> tuple[Any, ...]:
        """Read a YAML file, as `parse_dict` reads a mapping."""
        return self._parse_file(yaml_file, read_yaml, allow_extra_keys)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> NoReturn:
        """Refused, and `parse_args` with it: a namespace would lack the files and the types."""
        raise TypeError(
            "this parser gives configs, and not a namespace; call parse_args_into_dataclasses, "
            "with return_remaining_strings=True to keep unknown arguments"
        )

    parse_known_intermixed_args = parse_known_args

    def set_defaults(self, **defaults: Any) -> None:
        """Set defaults for flags that `add_argument` has added. A field's is refused."""
        taken = options_by_key(self._sections).keys() | self._flags.keys()
        for name, value in defaults.items():
            if option_name(name) in taken:
                raise TypeError(
                    f"set_defaults cannot set {name}={value!r}; make it the field's default, "
                    "or put it in one of config_files="
                )
        super().set_defaults(**defaults)

    def error(self, message: str) -> NoReturn:
        """Raise `ConfigError`, where argparse would exit."""
        raise ConfigError(f"{message}; --help lists the flags")

    def _parse_file(
        self, file: StrPath, read: Callable[[StrPath], Any], allow_extra_keys: bool
    ) -> tuple[Any, ...]:
        settings = Settings(self._sections, allow_extra_keys)
        _read_into(settings, file, read)
        return settings.build()

    def _add_option(self, option: Option, taken: Mapping[str, Option]) -> None:
        flags = [_flag_of(option.path), *map(_alias_flag, option.aliases)]
        flags = list(dict.fromkeys(flags))
        self._flags |= {option_name(flag): flag for flag in flags if flag.startswith("--")}
        shared: dict[str, Any] = {"action": _Note, "option": option, "default": argparse.SUPPRESS}
        count = "*" if takes_several(option.hint) else "?" if is_switch(option.hint) else None
        self.add_argument(
            *flags, nargs=count, metavar=_metavar(option), help=_help(option), **shared
        )
        if not is_switch(option.hint):
            return
        section, dot, name = option.path.rpartition(".")
        opposites = [f"no_{option.path}", f"{section}{dot}no_{name}"]
        opposites += [f"no_{option_name(flag)}" for flag in flags[1:] if flag.startswith("--")]
        if free := [key for key in opposites if key not in taken]:
            self._flags |= dict.fromkeys(free, _flag_of(free[0]))
            self.add_argument(_flag_of(free[0]), nargs=0, help=argparse.SUPPRESS, **shared)

    def _respelt(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        is_loose = flag.startswith("--") and flag not in self._option_string_actions
        return self._flags.get(option_name(flag), flag) + equals + value if is_loose else word

    def _refuse(self, word: str) -> NoReturn:
        if not word.startswith("-"):
            raise ConfigError(f"'{word}' belongs to no flag; quote a value that has spaces")
        known = {option_name(flag): flag for flag in self._option_string_actions if flag != EDGE}
        nearest = known.get(nearest_key(option_name(word), list(known)), "--help")
        raise ConfigError(f"unknown flag '{word}'; did you mean '{nearest}'?")


class _Note(argparse.Action):
    """Keeps a flag's words as they are, to be read after the files."""

    def __init__(self, option: Option, **options: Any) -> None:
        super().__init__(**options)
        self._option = option

    def __call__(self, parser: Any, namespace: Any, words: Any, flag: str | None = None) -> None:
        value: Any
        if self.nargs == 0 or (not words and words != "" and is_switch(self._option.hint)):
            value = self.nargs != 0
        else:
            value = Words(map(Text, [words] if isinstance(words, str) else words))
        vars(namespace).setdefault(_GIVEN, []).append((self._option, value, flag))


def _with_argument_files(args: Sequence[Any], first_file: StrPath | None) -> list[tuple[str, str]]:
    """Each word with its place. The files' words go first, so that the others win."""
    words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in args]
    files = [first_file] if first_file else []
    files += [word[1:] for word in words if word.startswith("@")]
    entries = [entry for file in files for entry in words_in(file)]
    entries += [(EDGE if word.startswith("@") else word, _COMMAND_LINE) for word in words]
    kept: list[tuple[str, str]] = []
    has_flags = True
    for entry, (following, _) in itertools.pairwise([*entries, (EDGE, "")]):
        has_flags = has_flags and entry[0] != "--"
        # An edge is needed only before a word that a flag could take.
        if entry[0] != EDGE or (kept and has_flags and not following.startswith("--")):
            kept.append(entry)
    return kept


def _read_into(settings: Settings, file: StrPath, read: Callable[[StrPath], Any]) -> None:
    with at_place(place := os.fspath(file)):
        values = read(file)
    settings.read(values, place)


def _flag_of(path: str) -> str:
    return "--" + path.replace("_", "-")


def _alias_flag(alias: str) -> str:
    return alias if alias.startswith("-") else f"-{alias}" if len(alias) == 1 else _flag_of(alias)


def _metavar(option: Option) -> str:
    choices = {v: k for each in members_of(option.hint) for k, v in choices_of(each).items()}
    names = list(map(str, option.choices or choices.values()))
    return "{" + ",".join(names) + "}" if names else "VALUE"


def _help(option: Option) -> str:
    default = option.default.value if isinstance(option.default, enum.Enum) else option.default
    notes = ["required" if default is MISSING else f"default: {default}"]
    if is_switch(option.hint):
        notes.append(f"off: {_flag_of(f'no_{option.path}')}")
    return f"{option.help} ({'; '.join(notes)})".strip().replace("%", "%%")
