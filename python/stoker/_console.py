"""Standard output as Python has it, which may not be the process's own."""

import os
import shutil
import sys
from contextlib import suppress


def write(text: bytes) -> None:
    """A closed pipe, a lost terminal or one that cannot show a name must not stop training."""
    with suppress(OSError, UnicodeEncodeError):
        print(text.decode(errors="replace"), end="", flush=True)


def terminal_columns() -> int:
    is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return shutil.get_terminal_size().columns if is_terminal else 0
