"""Records training steps with torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoker._C import Trace
from stoker._types import StrPath


@contextmanager
def profile_training(
    active_steps: int = 20, output_path: StrPath = "trace.json", warmup_steps: int = 0
) -> Iterator[Trace]:
    """Record `active_steps` steps after `warmup_steps`, in a file that Perfetto opens.

    Call the value's `step()` after each training step. The file is written after the last of them,
    or when the `with` ends.
    """
    trace = Trace(active_steps, output_path, warmup_steps)
    try:
        yield trace
    finally:
        trace.finish()
