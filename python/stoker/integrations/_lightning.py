"""Lightning's Trainer: a callback follows each pass, within a wrapper of each whole call."""

import functools
from typing import Any

from stoker.integrations._attachment import obstacle_in
from stoker.integrations._lightning_callbacks import Hooks, put_first
from stoker.integrations._lightning_resume import make_resumable

_PLANNABLE_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy"}


def obstacle_to_budget(trainer: Any) -> str | None:
    strategy = trainer.strategy
    names = {base.__name__ for base in type(strategy).__mro__}
    if "DeepSpeedStrategy" in names:
        return "DeepSpeed"
    return None if names & _PLANNABLE_STRATEGIES else type(strategy).__name__


def _obstacle_to_fitting(trainer: Any, module: Any) -> str | None:
    if not module.automatic_optimization:
        return "manual optimization"
    if any(type(each).__name__ == "BatchSizeFinder" for each in trainer.callbacks):
        return "BatchSizeFinder, which would never run out of memory"
    return "torch.compile" if module._compiler_ctx else obstacle_in(module)


def _run(trainer: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """All of a `fit`, `validate`, `test` or `predict`. No callback is sure to hear of their end."""
    is_planned = trainer.stoker.has_budget and trainer.state.fn == "fit"
    if is_planned and (obstacle := _obstacle_to_fitting(trainer, module)):
        raise trainer.stoker.refusal(obstacle)
    with trainer.stoker.call(module, trainer.strategy.root_device):
        return type(trainer)._run(trainer, module, *args, **kwargs)


class Stoker(Hooks):
    """Follows each pass."""

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.stoker.has_budget and trainer.optimizers:
            # Lightning clears the gradients only after the next forward pass.
            trainer.stoker.begin_pass(
                trainer.model,
                trainer.optimizers[0],
                batch,
                accumulates=True,
                is_resumed=trainer.global_step > 0,
            )

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        trainer.stoker.end_forward()

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        trainer.stoker.end_pass()

    # A module may skip a batch, or the rest of an epoch.

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        trainer.stoker.abandon_pass()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        trainer.stoker.abandon_pass()


def hook_into(trainer: Any) -> None:
    make_resumable(trainer)
    trainer._run = functools.partial(_run, trainer)
    put_first(trainer, Stoker)
