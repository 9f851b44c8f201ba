"""Exact resume for a Transformers `Trainer`, from its own checkpoints and by its own call.

A save comes after an update, or after an epoch's `on_epoch_end`. Stoker adds a file with what the
Trainer leaves out, and a resume enters the Trainer's loop at that same point.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from stoker import _random
from stoker._data.inspection import generators_in
from stoker._data.prepared import PreparedReader, reader_for
from stoker._data.reader import Reader, StandIn
from stoker.integrations import _buckets, _resuming, _trl_metrics
from stoker.integrations import _transformers_folders as folders
from stoker.integrations._resuming import overridden
from stoker.integrations._transformers_preemption import Preemption, catch_up

# Callbacks cannot say where a run goes on, nor write before old checkpoints are deleted.
_WRAPPED = (
    "_init_training_state",
    "_run_epoch",
    "evaluation_loop",
    "_save_checkpoint",
    "_finalize_training",
)
_CHECKPOINT = "resume_from_checkpoint"


def make_resumable(trainer: Any) -> None:
    _resuming.require(trainer, "transformers 5.27 or later", "get_resumed_dataloader", *_WRAPPED)
    train = trainer.train

    @wraps(train)
    def resumable_train(*given: Any, **kwargs: Any) -> Any:
        args, place = list(given), _place_of_checkpoint(train)
        if _CHECKPOINT in kwargs:
            kwargs[_CHECKPOINT] = _whole_checkpoint(trainer, kwargs[_CHECKPOINT])
        elif place is not None and place < len(args):
            args[place] = _whole_checkpoint(trainer, args[place])
        run = _Run(trainer)
        methods = {
            name: partial(getattr(run, name.lstrip("_")), getattr(trainer, name))
            for name in _WRAPPED
        }
        handler = trainer.callback_handler
        on_save = partial(run.call_on_save, handler.on_save)
        # First, so that the others draw from generators that have been restored.
        handler.callbacks.insert(0, run)
        try:
            with ExitStack() as stack:
                stack.enter_context(overridden(trainer, **methods))
                stack.enter_context(overridden(handler, on_save=on_save))
                stack.callback(run.release_workers)
                run.preemption.take_over(stack)
                return train(*args, **kwargs)
        finally:
            trainer.remove_callback(run)

    trainer.train = resumable_train


def _place_of_checkpoint(train: Callable[..., Any]) -> int | None:
    """Among the positional arguments. A subclass's `train` may have any signature."""
    for place, each in enumerate(inspect.signature(train).parameters.values()):
        if each.name == _CHECKPOINT or each.kind is each.VAR_POSITIONAL:
            return place
    return None


def _whole_checkpoint(trainer: Any, asked: Any) -> Any:
    """What was asked for, unless its save was cut short. Then the one before it, if any."""
    if not asked:
        return asked
    run = Path(trainer.args.output_dir) if asked is True else Path(asked).parent
    found = folders.checkpoints_in(run)
    wanted = Path(asked) if asked is not True else found[-1] if found else None
    if wanted not in found:
        return asked
    earlier = found[: found.index(wanted) + 1]
    chosen = next((each for each in reversed(earlier) if not folders.is_cut_short(each)), None)
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save and run.resolve() == Path(trainer.args.output_dir).resolve():
        folders.repair(run)
    trainer.accelerator.wait_for_everyone()
    if chosen != wanted:
        outcome = f"resumes from {chosen.name}" if chosen else "starts from the beginning"
        warnings.warn(f"The save of {wanted} never finished, so the run {outcome}.", stacklevel=3)
    return chosen and str(chosen)


class _Run(TrainerCallback):  # type: ignore[misc]
    """One call of `train`. A method that is named for one of the Trainer's is given that first."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.preemption = Preemption(trainer)
        self._saved: dict[str, Any] | None = None
        self._reader: Reader | PreparedReader | None = None
        self._evaluated: dict[str, Reader | PreparedReader] = {}
        self._saved_evaluated: dict[str, Any] = {}
        self._epoch = self._updates = self._updates_per_epoch = 0
        self._skipped = 0
        """Batches that Transformers left out of this epoch, in a resume of its own."""
        self._is_after_epoch = self._is_within_step = False
        self._awaits_on_save: Path | None = None

    def release_workers(self) -> None:
        """Left to the garbage collector, their queues could be closed before they have stopped."""
        for reader in filter(None, (self._reader, *self._evaluated.values())):
            reader.release_workers()

    # Saving

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._is_within_step = True

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._is_within_step = False
        self._updates += 1

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._is_after_epoch = True

    def save_checkpoint(self, save: Callable[..., None], model: Any, trial: Any) -> None:
        trainer, args = self._trainer, self._trainer.args
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        if args.should_save:
            folders.begin_save(folder)
        self._awaits_on_save = folder
        saved = _resuming.gathered(self._state(), args.world_size)
        save_last_file = trainer.state.save_to_json

        def save_both(json_path: str) -> None:
            folders.write(Path(json_path).parent, saved)
            save_last_file(json_path)

        with overridden(trainer.state, save_to_json=save_both):
            save(model, trial)
        if args.should_save:
            folders.finish_save(folder)

    def call_on_save(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The callbacks may draw, as one does that samples from the model."""
        control = self._trainer.control = call(*args, **kwargs)
        folder, self._awaits_on_save = self._awaits_on_save, None
        if folder is not None:
            self._write(folder)
        return control

    def _write(self, folder: Path) -> None:
        args = self._trainer.args
        saved = _resuming.gathered(self._state(), args.world_size)
        if args.should_save and folder.is_dir():  # A callback may have moved it.
            folders.write(folder, saved)

    def _state(self) -> dict[str, Any]:
        trainer, control = self._trainer, self._trainer.control
        if trainer.args.save_only_model:
            return _resuming.inexact("the checkpoint was saved with save_only_model")
        if self._reader is None:
            return _resuming.inexact("the checkpoint was saved before training began")
        if self._is_within_step:  # Its batches have been handed out, and its update is not made.
            return _resuming.inexact("the checkpoint was saved in the middle of a step")
        is_complete = self._updates == self._updates_per_epoch or self._reader.is_over
        put_off = self.preemption.put_off
        evaluated = {name: reader.state_dict() for name, reader in self._evaluated.items()}
        return {
            "shape": self._shape(),
            "epoch": self._epoch,
            "updates": self._updates,
            "skipped": self._skipped,
            "should_epoch_stop": control.should_epoch_stop,
            "awaits_on_save": self._awaits_on_save is not None and put_off is None,
            "put_off": put_off,
            "is_after_epoch": self._is_after_epoch,
            # An epoch that was ended only to stop the run goes on when the run does.
            "is_epoch_over": is_complete or not control.should_training_stop,
            "loader": self._reader.state_dict(),
            "evaluated": self._saved_evaluated | evaluated,
            "evaluations_generators": _random.packed_states_of(self._evaluations_generators()),
            "callbacks": {name: each.state()["attributes"] for name, each in self._stateful()},
            "buckets": _buckets.next_layout(trainer.model_wrapped),
            "unlogged_loss": trainer._tr_loss.cpu(),
            "last_logged": trainer._globalstep_last_logged,
            "trl": _trl_metrics.state_of(trainer),
            "random": _resuming.random_state(trainer.args.device),
        }

    def _shape(self) -> dict[str, Any]:
        """What a place in the data means nothing without."""
        trainer, dataset = self._trainer, self._trainer.train_dataset
        return {
            "the batch size": trainer._train_batch_size,
            "gradient_accumulation_steps": trainer.args.gradient_accumulation_steps,
            "the data set's length": len(dataset) if has_length(dataset) else None,
        }

    def _evaluations_generators(self) -> dict[str, Any]:
        return generators_in(self._trainer.eval_dataset)

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        callbacks = self._trainer.callback_handler.callbacks
        for place, each in enumerate(callbacks):
            if isinstance(each, ExportableState) and "attributes" in each.state():
                alike = sum(type(other) is type(each) for other in callbacks[:place])
                yield f"{type(each).__name__} {alike}", each

    def finalize_training(self, finalize: Callable[..., Any], trial: Any, *rest: Any) -> Any:
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if self.preemption.put_off is not None:  # A limit of 1 would delete all but the best.
            with overridden(args, save_total_limit=None):
                return finalize(trial, *rest)
        if not args.should_save or args.save_total_limit != 1 or best is None:
            return finalize(trial, *rest)
        run = Path(self._trainer._get_output_dir(trial))
        for folder in folders.checkpoints_in(run):
            if not folder.samefile(best):
                folders.give_up(folder)
        try:
            return finalize(trial, *rest)
        finally:
            folders.repair(run)

    # Resuming

    def init_training_state(
        self,
        init: Callable[..., tuple[int, int]],
        max_steps: int,
        updates_per_epoch: int,
        epochs: int,
        checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """Gives the epoch to begin with, and how many of its batches Transformers is to skip."""
        hosts_place = init(max_steps, updates_per_epoch, epochs, checkpoint, trial)
        self._updates_per_epoch = updates_per_epoch
        saved = self._saved = None if checkpoint is None else self._usable_state(Path(checkpoint))
        if saved is None:
            return hosts_place
        for name, callback in self._stateful():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        if saved["is_after_epoch"] and self._is_finished():
            return epochs, 0
        return saved["epoch"] + self._begins_an_epoch(saved), 0

    @staticmethod
    def _begins_an_epoch(saved: dict[str, Any]) -> bool:
        return bool(saved["is_after_epoch"] and saved["is_epoch_over"])

    def _usable_state(self, folder: Path) -> dict[str, Any] | None:
        args = self._trainer.args
        saved = _resuming.own_share(folders.read(folder), args.process_index, args.world_size)
        if saved is None:
            return None
        if args.ignore_data_skip:
            _resuming.warn_of_hosts_resume("ignore_data_skip is set")
            return None
        for name, now in self._shape().items():
            if (before := saved["shape"][name]) != now:
                _resuming.warn_of_hosts_resume(f"{name} was {before}, and is now {now}")
                return None
        return saved

    def _is_finished(self) -> bool:
        """Another callback that stopped the run, as at a time limit, meant it to be resumed."""
        state = self._trainer.state
        return state.global_step >= state.max_steps or any(
            isinstance(each, EarlyStoppingCallback)
            and each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for _, each in self._stateful()
        )

    def on_epoch_begin(self, *args: Any, train_dataloader: Any, **kwargs: Any) -> None:
        self._is_after_epoch = self._is_within_step = False
        if self._saved is not None and self._begins_an_epoch(self._saved):
            self._restore(train_dataloader, goes_on=False)

    def _restore(self, loader: Any, *, goes_on: bool) -> None:
        trainer, saved, self._saved = self._trainer, self._saved, None
        assert saved is not None
        self._read(loader, saved["skipped"]).restore(saved["loader"], goes_on=goes_on)
        self._saved_evaluated = saved["evaluated"]
        _random.set_states(self._evaluations_generators(), saved["evaluations_generators"])
        trainer._tr_loss.copy_(saved["unlogged_loss"])
        trainer._total_loss_scalar -= saved["unlogged_loss"].item()  # That is of this call alone.
        trainer._globalstep_last_logged = saved["last_logged"]
        _trl_metrics.restore(trainer, saved.get("trl"))
        _buckets.restore(trainer.model_wrapped, saved["buckets"])
        _resuming.set_random_state(trainer.args.device, saved["random"])
        _resuming.warn_unless_runs_repeat(trainer.args.device, "full_determinism=True")
        trainer.accelerator.wait_for_everyone()  # The same step may be saved again at once.
        if saved["awaits_on_save"]:
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _read(self, loader: Any, skipped: int) -> Reader | PreparedReader:
        if skipped:
            loader = self._trainer.get_resumed_dataloader(loader, skipped)
        if self._reader is None or self._reader.loader is not loader:
            self._reader = reader_for(loader)
        self._skipped = skipped
        return self._reader

    def run_epoch(self, run: Callable[..., None], **given: Any) -> None:
        trainer, saved, loader = self._trainer, self._saved, given["train_dataloader"]
        window = trainer.args.gradient_accumulation_steps
        is_first = given["epoch"] == given["epochs_trained"]
        self._epoch = given["epoch"]
        with ExitStack() as stack:
            if is_first and (saved is not None or self._reader is not None):
                stack.enter_context(overridden(trainer, _load_rng_state=lambda _: None))
            if saved is None:
                skipped = given["steps_trained_in_current_epoch"] if is_first else 0
                iterate, self._updates = self._read(loader, skipped).begin, skipped // window
            else:
                self._restore(loader, goes_on=True)
                assert self._reader is not None
                iterate, self._updates = self._reader.go_on, saved["updates"]
                trainer.control.should_training_stop = self._is_finished()
                trainer.control.should_epoch_stop = saved["should_epoch_stop"]
                if saved["put_off"]:
                    catch_up(trainer, saved["put_off"], given)
                is_left = trainer.control.should_epoch_stop or trainer.control.should_training_stop
                done = self._updates_per_epoch if is_left else self._updates
                given["steps_trained_in_current_epoch"] = done * window
            assert self._reader is not None
            stand_in = given["train_dataloader"] = StandIn(self._reader.loader, iterate)
            stack.enter_context(overridden(trainer, get_resumed_dataloader=lambda *_: stand_in))
            run(**given)

    def evaluation_loop(
        self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Persistent workers carry their generators on, and only their start draws a seed."""
        if not getattr(dataloader, "persistent_workers", False):
            return loop(dataloader, *args, **kwargs)
        name = kwargs.get("metric_key_prefix", "eval")
        reader = self._evaluated.get(name)
        if reader is None or reader.loader is not dataloader:
            reader = self._evaluated[name] = reader_for(dataloader)
        if saved := self._saved_evaluated.pop(name, None):
            with _random.borrowed(generators_in(dataloader)):
                reader.restore(saved, goes_on=False)
        return loop(StandIn(dataloader, reader.begin), *args, **kwargs)
