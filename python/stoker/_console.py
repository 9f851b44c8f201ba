"""Standard output as Python has it, which may not be the process's own."""

import os
import shutil
import sys
from contextlib import suppress


def write(text: bytes) -> None:
    """A closed pipe or a lost terminal is no reason to stop training."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):
        print(
            text.decode(errors="replace").encode(encoding, "replace").decode(encoding),
            end="",
            flush=True,
        )


def terminal_columns() -> int:
    is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return shutil.get_terminal_size().columns if is_terminal else 0
