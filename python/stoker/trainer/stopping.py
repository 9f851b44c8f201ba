"""Lets a run finish its batch and save before a signal ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from stoker import _C


class Terminated(SystemExit):
    """Raised by `Trainer.fit` after SIGTERM, once the run is saved.

    It is a `SystemExit`, so uncaught, it ends Python quietly with the status 143.
    """

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)


@contextmanager
def first_interrupt_noted() -> Iterator[None]:
    """The first Ctrl-C only asks the loop to stop. A second one is raised at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    has_come = False

    def handle(number: int, _: object) -> None:
        nonlocal has_come
        if has_come:
            raise KeyboardInterrupt
        has_come = True
        _C.note_signal(number)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if has_come:  # Perhaps after the loop's last look.
            _C.note_signal(0)
    if has_come:
        raise KeyboardInterrupt


def raise_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated
