"""Where in Lightning's loop a save happens, and how to do the rest of that epoch from there.

Lightning saves from within hooks. Its own restart guesses the place from counters, and leaves out
what was still to come: other hooks, a validation, a scheduler's step or the whole end of an epoch.
"""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stoker.integrations._resuming import overridden

BATCH_END, VALIDATION_END = "on_train_batch_end", "on_validation_end"
EPOCH_END = "on_train_epoch_end"
BETWEEN_BATCHES, BETWEEN_EPOCHS = "between batches", "between epochs"
BEFORE_VALIDATION = "before a validation"
RESUMABLE = (
    BATCH_END,
    BEFORE_VALIDATION,
    VALIDATION_END,
    EPOCH_END,
    BETWEEN_BATCHES,
    BETWEEN_EPOCHS,
)

_MODULE = "the module"
_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")
_REQUEUE = "_slurm_sigusr_handler_fn"


@dataclass
class Moment:
    hook: str
    """Or one of the places between hooks."""
    owner: str = _MODULE
    """Whose hook it is."""
    outputs: Any = None
    """Of the training step, as far as they are plain."""


def name_of(trainer: Any, callback: Any) -> str:
    """The same in another process."""
    alike = [each for each in trainer.callbacks if each.state_key == callback.state_key]
    return f"{callback.state_key} {alike.index(callback)}"


def present(trainer: Any) -> Moment:
    """Only the stack tells which hooks have run, since any of them may save."""
    frame, call = inspect.currentframe(), {}
    while frame is not None:
        if frame.f_code.co_name == _REQUEUE:  # It interrupts each rank anywhere, even in a hook.
            return Moment("SLURM's signal handler")
        if frame.f_code.co_name in _CALLERS and frame.f_locals.get("trainer") is trainer:
            call = dict(frame.f_locals)
        frame = frame.f_back
    hook = call.get("hook_name", "no hook")
    is_sigterm = hook == "on_exception" and type(call["args"][0]).__name__ == "SIGTERMException"
    if is_sigterm and trainer.validating:
        return Moment(BEFORE_VALIDATION)
    if is_sigterm or hook == "on_train_end":
        epochs = trainer.fit_loop.epoch_progress.total
        return Moment(BETWEEN_EPOCHS if epochs.completed == epochs.started else BETWEEN_BATCHES)
    owner = name_of(trainer, call["callback"]) if "callback" in call else _MODULE
    return Moment(hook, owner, _plain(call["args"][0]) if hook == BATCH_END else None)


def _plain(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {key: _plain(value) for key, value in outputs.items() if isinstance(key, str)}
    if isinstance(outputs, (list, tuple)):
        entries = [_plain(each) for each in outputs]
        return entries if isinstance(outputs, list) else tuple(entries)
    if isinstance(outputs, Tensor):
        return outputs.detach().cpu()
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(outputs, (numpy.ndarray, numpy.generic)):
        return outputs if outputs.dtype.kind in "biufc" else None
    return outputs if isinstance(outputs, (int, float, str)) else None


@contextmanager
def _forgiven(hook: str) -> Iterator[None]:
    """It may need what an earlier hook kept in the process that saved, and so fail every resume."""
    try:
        yield
    except Exception as error:
        warnings.warn(
            f"{hook} was still to come at the save, and now raised {error!r}. The run goes on "
            "without it, and so may differ from the unbroken one.",
            stacklevel=2,
        )


def _finish_hook(trainer: Any, lightning: Any, moment: Moment, *args: Any) -> None:
    """Calls those whose turn comes after the owner's."""
    kinds, call = lightning.callbacks, lightning.trainer.call
    module, monitors = trainer.lightning_module, (kinds.EarlyStopping, kinds.Checkpoint)
    order = [*trainer.callbacks, None]
    if moment.hook == EPOCH_END:
        order.sort(key=lambda each: isinstance(each, monitors))
    names = [name_of(trainer, each) if each else _MODULE for each in order]
    # A checkpoint callback that the run no longer has would have come after all other callbacks.
    is_after_module = moment.hook == EPOCH_END
    unknown = len(order) if is_after_module else len(order) - 1
    for each in order[names.index(moment.owner) + 1 if moment.owner in names else unknown :]:
        name = f"{type(each or module).__name__}.{moment.hook}"
        guard = nullcontext() if isinstance(each, monitors) else _forgiven(name)
        with guard, overridden(module, _current_fx_name=moment.hook):
            if each is None:
                call._call_lightning_module_hook(trainer, moment.hook, *args)
            elif not isinstance(each, kinds.ProgressBar):
                getattr(each, moment.hook)(trainer, module, *args)


def finish_epoch(trainer: Any, lightning: Any, moment: Moment, batch: Any) -> None:
    """These are the ends of Lightning's own methods, from the hook on."""
    fit, logs = trainer.fit_loop, trainer._logger_connector
    loop, fetcher = fit.epoch_loop, fit._data_fetcher
    if moment.hook == BETWEEN_EPOCHS:
        return
    if moment.hook == EPOCH_END:
        _finish_hook(trainer, lightning, moment)
        logs.on_epoch_end()
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        with overridden(loop, _batches_that_stepped=loop._batches_that_stepped - 1):
            logs.update_train_epoch_metrics()
        fit.epoch_progress.increment_completed()
        return
    logs._first_loop_iter = False
    if moment.hook == BATCH_END:
        outputs = trainer.strategy.batch_to_device(moment.outputs)
        _finish_hook(trainer, lightning, moment, outputs, batch, loop.batch_idx)
        logs.on_batch_end()
        loop.batch_progress.increment_completed()
        logs.update_train_step_metrics()
    elif moment.hook == VALIDATION_END:
        trainer.validating = True
        _finish_hook(trainer, lightning, moment)
        trainer.training, loop._skip_next_val = True, True
    if moment.hook != BETWEEN_BATCHES:
        loop.on_advance_end(fetcher)
    with suppress(StopIteration):
        while not loop.done:
            loop.advance(fetcher)
            loop.on_advance_end(fetcher)
    fit.on_advance_end()
