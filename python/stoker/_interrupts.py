"""Defers Ctrl-C until an optimizer update is complete."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 10 us of enum look-ups a call.
import threading
from collections.abc import Callable
from typing import Any


def hold() -> Callable[[], None]:
    """Note SIGINT instead of handling it, until the returned function is called."""
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return lambda: None
    noted: list[tuple[Any, ...]] = []
    _signal.signal(_signal.SIGINT, lambda *arguments: noted.append(arguments))

    def release() -> None:
        _signal.signal(_signal.SIGINT, handler)
        if noted:
            handler(*noted[0])

    return release
