"""Exact resume for a Lightning `Trainer`, from its own checkpoints and by its own call.

A checkpoint gains the entry "stoker", with each rank's generators, place in the data, metrics and
any gradients of an open window. A resume goes on from the very hook that saved.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from stoker.integrations import _buckets, _lightning_files, _lightning_metrics, _resuming
from stoker.integrations import _lightning_moment as moments
from stoker.integrations._lightning_callbacks import Hooks, put_first
from stoker.integrations._lightning_loaders import Loaders
from stoker.integrations._resuming import overridden

_ENTRY = "stoker"


def make_resumable(trainer: Any) -> None:
    _resuming.require(trainer.fit_loop, "lightning 2.6 or later", "is_resuming")
    put_first(trainer, ExactResume)


class ExactResume(Hooks):
    """It has no state of its own, so that Lightning does not miss it when Stoker is absent."""

    _fit: "_Fit | None" = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Not before, since a strategy that spawns its ranks pickles the Trainer.
        if stage == "fit":
            if self._fit is not None:
                self._fit.close()
            self._fit = _Fit(trainer, self.lightning)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.release_workers()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.is_window_open = True

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._fit is not None:
            self._fit.is_window_open = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.note_end()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._fit is not None:
            checkpoint[_ENTRY] = self._fit.saved()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._fit is not None and trainer.state.fn == "fit":
            self._fit.load(checkpoint.get(_ENTRY))


class _Fit:
    """One call of `fit`. Lightning has no hooks for its loops, so this overrides their methods."""

    def __init__(self, trainer: Any, lightning: Any) -> None:
        self._trainer, self._lightning = trainer, lightning
        self._loop, self._validation = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._train = Loaders(self._loop, "_last_train_dl_reload_epoch")
        self._val = Loaders(self._validation, "_last_val_dl_reload_epoch")
        self._loaded: dict[str, Any] | None = None
        self._at_end: dict[str, Any] | None = None
        self._before_validation: dict[str, Any] = {}
        self.is_window_open = False
        # A checkpoint replaces these with its own.
        self._patiences = [(each, each.patience) for each in trainer.early_stopping_callbacks]

        self._overrides = stack = ExitStack()
        loop = self._loop
        stack.enter_context(
            overridden(
                loop,
                run=partial(self._run, loop.run),
                setup_data=self._train.setup_data,
                # This comes between making the loaders and opening their first epoch.
                _load_combined_loader_states=partial(
                    self._adopt, loop._load_combined_loader_states
                ),
            )
        )
        validate = partial(self._validate, self._validation.run)
        stack.enter_context(
            overridden(self._validation, run=validate, setup_data=self._val.setup_data)
        )
        check = partial(self._check_sanity, trainer._run_sanity_check)
        stack.enter_context(overridden(trainer, _run_sanity_check=check))
        _lightning_files.protect(trainer, lightning, stack)

    def release_workers(self) -> None:
        self._train.release_workers()
        self._val.release_workers()

    def close(self) -> None:
        self._overrides.close()
        self._train.close()
        self._val.close()

    def _adopt(self, load_their_states: Callable[[], None]) -> None:
        if self._loaded is None:
            load_their_states()
        self._train.stand_in()

    # Saving

    def note_end(self) -> None:
        """For a save after `fit`, when the loaders are gone."""
        self._at_end = self.saved()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """One that SIGTERM cuts short is done again from its start."""
        moment = moments.Moment(moments.BEFORE_VALIDATION)
        self._before_validation = deepcopy(self._what_validation_changes(moment))
        return validate()

    def saved(self) -> dict[str, Any]:
        """A save that has no place needs no other rank, since this may be the one that raised."""
        if self._at_end is not None:
            return self._at_end
        moment, ranks = moments.present(self._trainer), self._trainer.world_size
        if not self._loop.epoch_progress.total.ready:  # Nothing has been trained.
            return _resuming.alike({}, ranks)
        if moment.hook not in moments.RESUMABLE or self._loop._data_fetcher is None:
            cause = f"the checkpoint was saved in {moment.hook}"
            return _resuming.alike(_resuming.inexact(cause), ranks)
        if ranks > 1 and self._trainer.interrupted:  # By SIGTERM, which each rank hears by itself.
            place = f"{moment.hook} {self._loop.total_batch_idx}"
            if not _resuming.all_ranks_reach(place):
                cause = "SIGTERM did not stop all ranks at the same batch"
                return _resuming.alike(_resuming.inexact(cause), ranks)
        return _resuming.gathered(self._state(moment), ranks)

    def _state(self, moment: moments.Moment) -> dict[str, Any]:
        trainer = self._trainer
        parameters = trainer.lightning_module.named_parameters() if self.is_window_open else ()
        is_cut_short = moment.hook == moments.BEFORE_VALIDATION
        return {
            **(self._before_validation if is_cut_short else self._what_validation_changes(moment)),
            "moment": asdict(moment),
            "train": self._train.state_dict(),
            "fetcher": self._train.fetchers_state(),
            "gradients": {
                name: each.grad.to("cpu", copy=True)
                for name, each in parameters
                if each.grad is not None
            },
            "buckets": _buckets.next_layout(trainer.strategy.model),
        }

    def _what_validation_changes(self, moment: moments.Moment) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "val": self._val.state_dict(),
            "metrics": _lightning_metrics.state_dict(trainer),
            "savers": self._savers_state(moment),
            "should_stop": trainer.should_stop,
            "random": _resuming.random_state(trainer.strategy.root_device),
        }

    def _savers(self) -> dict[str, Any]:
        savers = self._trainer.checkpoint_callbacks
        kind = self._lightning.callbacks.ModelCheckpoint
        return {moments.name_of(self._trainer, it): it for it in savers if isinstance(it, kind)}

    def _savers_state(self, moment: moments.Moment) -> dict[str, Any]:
        """As it will be once this save is over. Else they save the same step again."""
        states = {}
        for name, saver in self._savers().items():
            is_saving = name == moment.owner
            step = self._trainer.global_step if is_saving else saver._last_global_step_saved
            is_deferred = saver._defer_save_until_validation and not is_saving
            states[name] = {
                "_last_global_step_saved": step,
                "_defer_save_until_validation": is_deferred,
            }
        return states

    # Resuming

    def load(self, saved: dict[str, Any] | None) -> None:
        rank, ranks = self._trainer.global_rank, self._trainer.world_size
        self._loaded = _resuming.own_share(saved, rank, ranks) or None

    def _check_sanity(self, check: Callable[[], None]) -> None:
        if self._loaded is None:
            check()

    def _run(self, run: Callable[[], None]) -> None:
        state, loop = self._loaded, self._loop
        self._at_end = None
        is_exact = state is not None and self._make_loaders(state)
        self._loaded = None
        if state is None or not is_exact:
            run()
            return
        moment = self._restore_counters(state)
        if moment.hook == moments.BETWEEN_EPOCHS and loop.done:
            return
        batch = self._restore(state, moment)
        moments.finish_epoch(self._trainer, self._lightning, moment, batch)
        del state, batch
        with suppress(StopIteration):
            while not loop.done:
                loop.on_advance_start()
                loop.advance()
                loop.on_advance_end()
        loop.on_run_end()

    def _make_loaders(self, state: dict[str, Any]) -> bool:
        """Tells if the saved place is one in these."""
        self._train.make_again(state["train"])
        before, now = state["train"]["signature"], self._train.signature()
        if before != now:
            _resuming.warn_of_hosts_resume(f"the data was {before}, and is now {now}")
            self._loop._combined_loader = None
            return False
        self._trainer.validating = True
        self._val.make_again(state["val"])
        self._trainer.training = True
        return True

    def _restore_counters(self, state: dict[str, Any]) -> moments.Moment:
        """Lightning has loaded them, and is kept from guessing at what they mean."""
        loop, epochs = self._loop, self._loop.epoch_progress
        loop.epoch_loop.on_run_start(loop._data_fetcher)
        for each in (loop, loop.epoch_loop, self._validation):
            each.on_iteration_done()
        self._trainer.should_stop = state["should_stop"] and self._stays_stopped()
        moment = moments.Moment(**state["moment"])
        is_after_epoch = moment.hook in (moments.EPOCH_END, moments.BETWEEN_EPOCHS)
        if not is_after_epoch or loop.epoch_loop.done:
            return moment
        # An epoch that was ended only to stop the run, as at a time limit, goes on with the run.
        for counts in (epochs.total, epochs.current):
            counts.processed = counts.completed = counts.started - 1
        return moments.Moment(moments.BETWEEN_BATCHES)

    def _stays_stopped(self) -> bool:
        """Only early stopping ends a run for good, unless it is gone or was given more patience."""
        for each, patience in self._patiences:
            reasons = type(each.stopping_reason)
            if each.stopping_reason is reasons.PATIENCE_EXHAUSTED and patience > each.wait_count:
                each.stopping_reason, each.patience = reasons.NOT_STOPPED, patience
        return any(each.stopping_reason.value for each, _ in self._patiences)

    def _restore(self, state: dict[str, Any], moment: moments.Moment) -> Any:
        """Gives the batch that `on_train_batch_end` is about."""
        trainer, loop, module = self._trainer, self._loop, self._trainer.lightning_module
        goes_on = moment.hook not in (moments.EPOCH_END, moments.BETWEEN_EPOCHS)
        torch.set_grad_enabled(True)
        counts = loop.epoch_progress.state_dict()
        loop.on_run_start()
        loop.epoch_progress.load_state_dict(counts)
        self._warn_of_swa()
        _buckets.restore(trainer.strategy.model, state["buckets"])

        self._train.set_epoch(trainer.current_epoch - (moment.hook == moments.BETWEEN_EPOCHS))
        if state["val"]["signature"] == self._val.signature():
            self._val.restore(state["val"], goes_on=False)
        self._train.restore(state["train"], goes_on=goes_on)
        batch = self._train.go_on(state["fetcher"]) if goes_on else None
        if goes_on:
            self._begin_epoch_again()
        if moment.hook == moments.BATCH_END:
            batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            batch = trainer.strategy.batch_to_device(batch)

        for name, parameter in module.named_parameters():
            if name in state["gradients"]:
                parameter.grad = state["gradients"][name].to(parameter.device)
        self.is_window_open = bool(state["gradients"])
        _lightning_metrics.load_state_dict(trainer, state["metrics"])
        for name, saver in self._savers().items():
            vars(saver).update(state["savers"].get(name, {}))
        _resuming.set_random_state(trainer.strategy.root_device, state["random"])
        _resuming.warn_unless_runs_repeat(trainer.strategy.root_device, "deterministic=True")
        return batch

    def _begin_epoch_again(self) -> None:
        """For those of Lightning's callbacks that only set things up for it."""
        trainer, kinds = self._trainer, self._lightning.callbacks
        for each in trainer.callbacks:
            if isinstance(each, (kinds.ProgressBar, kinds.GradientAccumulationScheduler)):
                each.on_train_epoch_start(trainer, trainer.lightning_module)

    def _warn_of_swa(self) -> None:
        trainer, swa = self._trainer, self._lightning.callbacks.StochasticWeightAveraging
        if any(isinstance(each, swa) for each in trainer.callbacks):
            warnings.warn(
                "StochasticWeightAveraging restarts its own schedule, so the resumed run may "
                "differ from the unbroken one. WeightAveraging resumes exactly.",
                stacklevel=2,
            )
