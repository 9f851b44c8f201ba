"""Stoker's speed for a script that keeps its own loop."""

import threading
from contextlib import ExitStack

from stoker import _C, _stand_ins
from stoker.report import Report, report_of

_lock = threading.RLock()
_in_force: set["Enabled"] = set()
_installed = ExitStack()


class Enabled:
    """What `enable` returns. It is a context manager too.

    Stoker stays on until `disable`, even if nothing refers to this.
    """

    def __init__(self) -> None:
        with _lock:
            self._native = _C.Enabled()
            if not _in_force:
                _installed.enter_context(_stand_ins.install())
            _in_force.add(self)

    def disable(self) -> None:
        """Go back to torch's kernels, once every other call of `enable` has ended too."""
        with _lock:
            _in_force.discard(self)
            self._native.disable()
            if not _in_force:
                _installed.close()

    def report(self) -> Report:
        """What has run on Stoker's kernels since `enable`, and what was left to torch."""
        return report_of(*self._native.report(None))

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()


def enable() -> Enabled:
    """Give the whole process Stoker's kernels and memory pool, and fuse torch's optimizers.

    The script keeps its own precision, clipping, schedule and loop, and its results change only by
    rounding. `stoker run` does the same for a script that is not edited.
    """
    return Enabled()
