"""Steps a torch scheduler so that the user's own `scheduler.step()` does not count again."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

_COUNT_EPOCHS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
)

# For each scheduler, the step functions that live Accelerators hold.
_drivers: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Callable[[], None]]]" = (
    weakref.WeakKeyDictionary()
)


def _blank(base: type) -> Any:
    return object.__new__(base)


@functools.cache
def _driven(base: type) -> type:
    """A subclass whose `step` yields to an Accelerator.

    An attribute on the instance would do as much, but would end up in its `state_dict()`.
    """

    def step(self: Any, *args: Any, **kwargs: Any) -> None:
        if not _drivers.get(self):
            base.step(self, *args, **kwargs)  # type: ignore[attr-defined]
        elif args or kwargs:
            raise ValueError(
                "an Accelerator steps this scheduler, so step() takes no position; to step it "
                "yourself, do not hand it in"
            )

    def reduce(self: Any, protocol: int) -> Any:
        return (_blank, (base,), *base.__reduce_ex__(self, protocol)[2:])  # type: ignore[call-arg]

    members = {"step": step, "__reduce_ex__": reduce, "_undriven": base, "__slots__": ()}
    return type(base.__name__, (base,), members)


def _class_of(scheduler: Any) -> Any:
    return getattr(scheduler, "_undriven", type(scheduler))


def check_usable(scheduler: Any, optimizer: Optimizer) -> None:
    """Refuse a scheduler that would not change this optimizer's rate."""
    if not callable(getattr(scheduler, "step", None)):
        raise TypeError(
            f"the scheduler needs a step() method, but got a {type(scheduler).__name__}"
        )
    if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        try:
            inspect.signature(_class_of(scheduler).step).bind(scheduler)
        except TypeError as error:
            raise TypeError(
                f"an Accelerator calls step() with no arguments, but {type(scheduler).__name__} is "
                f"{error}; do not hand it in, and step it yourself"
            ) from None
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("the scheduler was built on another optimizer; build it on this one")


def driver_for(scheduler: Any, interval: str) -> Callable[[], None] | None:
    """The function that steps `scheduler`, or None if it needs a value that only the user has."""
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return None
    if interval == "update" and isinstance(scheduler, _COUNT_EPOCHS):
        warnings.warn(
            f"{type(scheduler).__name__} will be stepped after every update. If it counts epochs, "
            "set scheduler_interval='epoch'.",
            stacklevel=3,
        )
    return functools.partial(_class_of(scheduler).step, scheduler)


def hand_over(scheduler: Any, driver: Callable[[], None]) -> None:
    """Make `scheduler.step()` do nothing for as long as `driver` lives."""
    _drivers.setdefault(scheduler, weakref.WeakSet()).add(driver)
    if not hasattr(scheduler, "_undriven"):
        scheduler.__class__ = _driven(type(scheduler))  # type: ignore[arg-type]
