"""Reads the files that users hand in."""

import os
from pathlib import Path


def config_bytes(source: str | bytes | os.PathLike[str], limit: int) -> bytes:
    """A config's text in UTF-8. Of a file, just enough is read to tell if it is over `limit`."""
    if isinstance(source, os.PathLike):
        with Path(source).open("rb") as file:
            source = file.read(limit + 1)
    if isinstance(source, str):
        if source.lower().endswith(".json"):
            raise ValueError(f"{source!r} is a file's name and not JSON; pass Path({source!r})")
        return source.encode()
    if not isinstance(source, bytes):
        raise TypeError(f"expected JSON text, bytes or a Path, but got a {type(source).__name__}")
    # Windows PowerShell saves UTF-16.
    is_utf16 = source[:2] in (b"\xff\xfe", b"\xfe\xff") and len(source) <= limit
    return source.decode("utf-16").encode() if is_utf16 else source
