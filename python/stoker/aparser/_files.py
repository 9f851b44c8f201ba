"""Config files and argument files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker import _C
from stoker._files import read_text
from stoker._types import StrPath
from stoker.aparser._values import ConfigError, as_config_error, at_place

MAX_WORDS = 10_000
MAX_NESTED_FILES = 16
EDGE = "--@"  # A hidden flag at each end of a file, so that no flag takes values from beyond it.

_PIECE = re.compile(
    r"""(?P<gap>(?:\s|\\\n)+)
      | '(?P<single>[^']*)'
      | "(?P<double>(?:[^"\\]|\\.)*)"
      | \\(?P<escaped>[\s"'\\#])
      | (?P<bare>[^\s"'][^\s"'\\]*)""",
    re.VERBOSE | re.DOTALL,
)


def read_json(file: StrPath) -> Any:
    with as_config_error():
        return _C.parse_config(_text_of(file))


def read_yaml(file: StrPath) -> Any:
    from stoker.aparser._yaml import parse_yaml  # Nothing else needs PyYAML.

    return parse_yaml(_text_of(file))


def read_config(file: StrPath) -> Any:
    """JSON by its ending, and else YAML."""
    return read_json(file) if Path(file).suffix.lower() == ".json" else read_yaml(file)


def words_in(file: StrPath) -> list[tuple[str, str]]:
    """Each word of an argument file with the file it is from. "@other" brings in another file."""
    found: list[tuple[str, str]] = []
    count = 0

    def read(name: str, depth: int) -> None:
        nonlocal count
        with at_place(name):
            if depth > MAX_NESTED_FILES:
                raise ConfigError(
                    f"it is over {MAX_NESTED_FILES} files deep; does one name itself?"
                )
            words = list(_split(_text_of(name)))
            if ("--", False) in words:
                raise ConfigError("'--' would end the flags outside the file too; remove it")
            if (count := count + len(words)) > MAX_WORDS:
                raise ConfigError(
                    f"argument files may have {MAX_WORDS} words in all, but have more"
                )
        found.append((EDGE, name))
        for word, is_file in words:
            if is_file:
                read(str(Path(name).parent / word[1:]), depth + 1)
            else:
                found.append((word, name))
        found.append((EDGE, name))

    read(os.fspath(file), 1)
    return found


def _text_of(file: StrPath) -> str:
    with as_config_error():
        text = read_text(Path(file).expanduser())
    if "\0" in text:
        raise ConfigError("it is not text, since it has a NUL; is it the right file, and whole?")
    return text


def _split(text: str) -> Iterator[tuple[str, bool]]:
    """Words as a shell reads them, and whether each names a file. Unlike shlex, this keeps the
    rest of "run#2", and the backslash of "data\\train"."""
    at, start, pieces = 0, 0, []
    text += "\n"
    while at < len(text):
        if at == start and text[at] == "#":
            at = start = text.index("\n", at)
        if not (match := _PIECE.match(text, at)):
            line = text.count("\n", 0, at) + 1
            raise ConfigError(f"the quote on line {line} is never closed")
        at, kind = match.end(), match.lastgroup or ""
        if kind != "gap":
            piece = match[kind]
            pieces.append(re.sub(r'\\(["\\])', r"\1", piece) if kind == "double" else piece)
            continue
        if pieces:
            yield "".join(pieces), text[start] == "@"
        start, pieces = at, []
