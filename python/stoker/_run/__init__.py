"""`stoker run`: becomes the Python that runs a script, with Stoker enabled once it imports torch.

That leaves the script's arguments, signals, tracebacks and exit status to Python itself, and lets
it set variables such as OMP_NUM_THREADS before torch reads them.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_CORES = os.sched_getaffinity(0)
"""Read before torch loads, since under OMP_PROC_BIND its OpenMP holds this thread to one core."""


def _own_flags() -> list[str]:
    """Those that this Python was given ahead of `stoker`, such as torchrun's `-u`."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def run(command: Sequence[str]) -> NoReturn:
    """`command` is what Python would be given: a script or `-m MODULE`, and its arguments."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError(
            "Python was started with -E, -I or -S, which would keep Stoker out of the script; "
            "leave that flag out, or call stoker.enable() in the script"
        )
    path = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "STOKER_RUN": f"{os.getpid()}:{sys.prefix}",
    }
    os.sched_setaffinity(0, _CORES)
    os.execve(sys.executable, [sys.executable, *_own_flags(), *command], environment)
