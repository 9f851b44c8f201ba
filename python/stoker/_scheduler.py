"""Steps a torch scheduler so that the user's own `scheduler.step()` does not count again."""

import functools
import inspect
import warnings
import weakref
from bisect import bisect_right
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from stoker import _optimizer

_COUNT_EPOCHS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
)

# For each scheduler, the drivers that live Accelerators hold.
_drivers: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Driver]]" = weakref.WeakKeyDictionary()


def _blank(base: type) -> Any:
    """Pickled schedulers name this function."""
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
    """Refuse a scheduler that would not change this optimizer's learning rate."""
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


class Driver:
    """Python's side of the engine's `Scheduler`."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.name: str = type(scheduler).__name__
        self.follows_metric = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        self.step = functools.partial(_class_of(scheduler).step, scheduler)
        self.mode: str | None = scheduler.mode if self.follows_metric else None
        self.usually_counts_epochs = isinstance(scheduler, _COUNT_EPOCHS)

    def take_over(self) -> None:
        """Make `scheduler.step()` do nothing while this lives, unless it needs a metric."""
        if self.follows_metric:
            return
        _drivers.setdefault(self._scheduler, weakref.WeakSet()).add(self)
        if not hasattr(self._scheduler, "_undriven"):
            self._scheduler.__class__ = _driven(type(self._scheduler))  # type: ignore[arg-type]

    def can_step_tentatively(self) -> bool:
        """A tensor learning rate is changed in place, so a shallow copy would not keep it."""
        return isinstance(self._scheduler, lr_scheduler.LRScheduler) and not any(
            isinstance(group["lr"], Tensor) for group in self._scheduler.optimizer.param_groups
        )

    def step_tentatively(self) -> None:
        state, before = self._scheduler.state_dict(), self._options()
        self.step()
        self._latest_step = state, before, self._options(), self._position()

    def take_back(self) -> None:
        """Undo `step_tentatively`, but for whatever the user has set or loaded since."""
        state, before, after, position = self._latest_step
        groups = self._scheduler.optimizer.param_groups
        for group, old, new in zip(groups, before, after, strict=False):
            group.update({key: old[key] for key in old if group.get(key) is new.get(key)})
        if self._position() == position:
            self._scheduler.load_state_dict(state)

    def _options(self) -> list[dict[str, Any]]:
        return [dict(group) for group in self._scheduler.optimizer.param_groups]

    def _position(self) -> int | None:
        return getattr(self._scheduler, "last_epoch", None)

    def state_dict(self) -> dict[str, Any]:
        """Without its functions, which the script that resumes has too."""
        if not hasattr(self._scheduler, "state_dict"):
            raise TypeError(f"{self.name} cannot be saved; give it state_dict and load_state_dict")
        return {
            key: value for key, value in self._scheduler.state_dict().items() if not callable(value)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scheduler.load_state_dict({**self._scheduler.state_dict(), **state})

    def refresh_learning_rates(self) -> None:
        """torch's schedulers go on from the last learning rate, so a cosine at 0 would stay."""
        active = self._scheduler
        while isinstance(active, lr_scheduler.SequentialLR):
            active = active._schedulers[bisect_right(active._milestones, active.last_epoch)]
        if hasattr(active, "_get_closed_form_lr"):
            self._scheduler._last_lr = active._last_lr = active._get_closed_form_lr()
            _optimizer.set_learning_rates(active.optimizer, active._last_lr)
        elif isinstance(active, lr_scheduler.ChainedScheduler):
            rates = _optimizer.learning_rates_of(active.optimizer)
            message = f"The changed ChainedScheduler goes on from the saved rates, {rates}."
            warnings.warn(message, stacklevel=1)
