"""Reads the config files that users hand in."""

import io
import json
import os
from pathlib import Path

from stoker import _C


def read_text(source: bytes | os.PathLike[str]) -> str:
    """UTF-8, or UTF-16 as Windows PowerShell saves it, with any line ending."""
    if isinstance(source, os.PathLike):
        with Path(source).open("rb") as file:
            source = file.read(_C.MAX_CONFIG_BYTES + 1)
    if len(source) > _C.MAX_CONFIG_BYTES:
        raise ValueError(f"it has over {_C.MAX_CONFIG_BYTES} bytes; is it the right file?")
    try:
        return io.TextIOWrapper(io.BytesIO(source), json.detect_encoding(source)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as that") from None


def config_bytes(source: str | bytes | os.PathLike[str]) -> bytes:
    """The UTF-8 of what a config's `from_json` is given."""
    if not isinstance(source, (str, bytes, os.PathLike)):
        raise TypeError(f"expected JSON text, bytes or a Path, but got a {type(source).__name__}")
    if isinstance(source, str) and source.lower().endswith(".json"):
        raise ValueError(f"{source!r} is a file's name and not JSON; pass Path({source!r})")
    return (source if isinstance(source, str) else read_text(source)).encode()
