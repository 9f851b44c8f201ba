"""Learning-rate schedules with warm-up."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker import _C, _optimizer
from stoker._types import check_state_of


class LRSchedule(LRScheduler):
    """A torch `LRScheduler` that follows a `Schedule`. `get_scheduler` makes one."""

    def __init__(self, optimizer: Optimizer, schedule: _C.Schedule) -> None:
        _optimizer.check_is_optimizer(optimizer)
        groups = optimizer.param_groups
        schedule.rates(0, [float(group.get("initial_lr", group["lr"])) for group in groups])
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """Each group's learning rate at the present step."""
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:
            self.base_lrs.append(group.setdefault("initial_lr", float(group["lr"])))
        if self.schedule.rests_at(self.last_epoch):
            return [*_optimizer.learning_rates_of(self.optimizer)]
        return [*self._get_closed_form_lr()]

    def _get_closed_form_lr(self) -> list[float]:
        return self.schedule.rates(self.last_epoch, [float(lr) for lr in self.base_lrs])

    def state_dict(self) -> dict[str, Any]:
        """The state, in plain values that `torch.load(weights_only=True)` opens."""
        base_lrs = [float(lr) for lr in self.base_lrs]
        return {
            "schedule": self.schedule.to_dict(),
            "last_epoch": self.last_epoch,
            "base_lrs": base_lrs,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a state. The optimizer may be restored before or after, or not at all."""
        check_state_of("schedule", state_dict, {"schedule", "last_epoch", "base_lrs"})
        schedule = _C.Schedule.from_dict(state_dict["schedule"])
        last_epoch, base_lrs = state_dict["last_epoch"], list(state_dict["base_lrs"])
        lrs = schedule.rates(max(last_epoch, 0), base_lrs)  # -1 is a phase that has not begun.
        present = _optimizer.learning_rates_of(self.optimizer)
        if len(lrs) != len(present):
            raise ValueError(
                f"the schedule has rates for {len(lrs)} parameter groups, but the optimizer has "
                f"{len(present)}; the state must come from the same optimizer"
            )
        # Learning rates other than this schedule's last were restored, or are a later phase's.
        if last_epoch >= 0 and present == [float(lr) for lr in self._last_lr]:
            _optimizer.set_learning_rates(self.optimizer, lrs)
        self.schedule, self.last_epoch, self.base_lrs = schedule, last_epoch, base_lrs
        self._last_lr = [*_optimizer.learning_rates_of(self.optimizer)]
        self._step_count = self.last_epoch + 1


def get_scheduler(
    name: str,
    optimizer: Optimizer,
    warmup_steps: int = 0,
    total_steps: int | None = None,
    max_lr: float | None = None,
    min_lr: float = 0.0,
) -> LRSchedule:
    """Make a `"cosine"`, `"linear"`, `"onecycle"` or `"constant"` learning-rate schedule.

    The learning rate rises linearly from 0 over `warmup_steps`, which count within `total_steps`,
    to `max_lr`: by default, the optimizer's. It then falls to `min_lr`, and stays there.
    `"constant"` does not fall, and needs no `total_steps`.
    """
    return LRSchedule(optimizer, _C.Schedule(name, warmup_steps, total_steps, max_lr, min_lr))


def create_cosine_schedule(optimizer: Optimizer, warmup_steps: int, total_steps: int) -> LRSchedule:
    """Make a schedule with a linear warm-up, and then half a cosine down to 0."""
    return get_scheduler("cosine", optimizer, warmup_steps, total_steps)
