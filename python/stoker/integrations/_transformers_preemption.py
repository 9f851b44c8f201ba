"""Puts off Transformers' just-in-time checkpoint, which SIGTERM asks for, to the end of the step.

Each rank would save wherever its own timer found it, mostly with batches taken and no update made.
The Trainer finishes that step in any case.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from stoker.integrations._resuming import overridden

_OTHER_HOOKS = ("on_step_begin", "on_pre_optimizer_step", "on_epoch_end")
_SLOW_DUTIES = ("should_evaluate", "should_save")


class Preemption:
    """For one call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_requested = False
        self.put_off: list[str] | None = None
        """From the checkpoint on: what was due at its step, and is left to the resume."""

    def take_over(self, stack: ExitStack) -> None:
        """Until `stack` is closed."""
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if manager := getattr(callback, "jit_manager", None):
                hooks: dict[str, Any] = dict.fromkeys(_OTHER_HOOKS, lambda *_, **__: None)
                hooks["on_step_end"] = partial(self._ask_ranks, manager)
                finish = partial(self._finish_step, manager, trainer._maybe_log_save_evaluate)
                stack.enter_context(overridden(callback, **hooks))
                stack.enter_context(overridden(trainer, _maybe_log_save_evaluate=finish))

    def _ask_ranks(self, manager: Any, *_: Any, **__: Any) -> None:
        own = torch.tensor(int(manager.is_checkpoint_requested), device=self._trainer.args.device)
        self._is_requested = bool(self._trainer.accelerator.reduce(own, "sum"))

    def _finish_step(
        self, manager: Any, finish: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """An evaluation could outlast the process, so only the log comes before the checkpoint."""
        if not self._is_requested:
            finish(*args, **kwargs)
        elif self.put_off is None:
            control = self._trainer.control
            self.put_off = [name for name in _SLOW_DUTIES if getattr(control, name)]
            vars(control).update(dict.fromkeys(_SLOW_DUTIES, False))
            finish(*args, **kwargs)
            manager.execute_jit_checkpoint()
            self._trainer.control.should_training_stop = True


def catch_up(trainer: Any, put_off: list[str], epoch: dict[str, Any]) -> None:
    """`epoch` has the arguments of the Trainer's `_run_epoch`."""
    trainer.control.should_log = False
    vars(trainer.control).update({name: name in put_off for name in _SLOW_DUTIES})
    names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
    trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *(epoch[name] for name in names))
