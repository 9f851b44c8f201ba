"""The Trainer, and what its add-ons derive from."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer

from stoker import _C, _model, _tree
from stoker._C import AcceleratorConfig
from stoker._data import Source, source_for
from stoker._formats import transformers_run
from stoker._types import StrPath
from stoker.accelerator import Accelerator, ForwardFn
from stoker.ema import EMA
from stoker.loggers import Logger
from stoker.report import Report
from stoker.swa import SWA
from stoker.trainer import stopping
from stoker.trainer.hooks import Hooks
from stoker.trainer.results import as_metrics, as_step, is_of_whole_set

History = dict[str, list[float]]
Loader = Iterable[Any]


class _Default(int):
    """Tells `epochs` that was left out from `epochs=1`."""


_ONE_EPOCH = _Default(1)


class Best(NamedTuple):
    """The best value of the monitored metric, and when it was seen."""

    value: float
    """The metric's value."""
    epoch: int
    """The epoch, counted from 1."""
    updates: int
    """The updates by then."""


class AddOnBase:
    """The base class of what `Trainer.add_on` takes. Derive from it, and override `apply`."""

    @classmethod
    def apply(cls, base_cls: type["Trainer"]) -> type["Trainer"]:
        """Return a subclass of `base_cls`. Its constructor may take more keywords."""
        raise NotImplementedError(f"{cls.__name__} must override apply(base_cls)")


class Trainer:
    """Run a whole training: epochs, validation, early stopping, logs and checkpoints.

    With a `run_dir`, running the script again resumes it. `scheduler`, `ema`, `device` and `config`
    are as for an `Accelerator`. The `*_every` options count updates. The table in docs/trainer.md
    describes every argument.

    Args:
        forward_fn: `forward_fn(model, batch)` returns the output. By default, the model is called
            with the batch as the signature of its `forward` suggests.
        loss_fn: `loss_fn(output, batch)` returns a mean loss, `(loss, count)` or a dict with
            `loss`. By default, the output is the loss.
        metric_fn: `metric_fn(output, batch)` returns a dict of means, or of metric objects such as
            torchmetrics'. Validation logs each as `val_<name>`.
        run_dir: The directory for checkpoints and logs. Without it, the run cannot resume.

    Attributes:
        accelerator (Accelerator): What runs the steps.
        model (torch.nn.Module): The model that it was given. `optimizer`, `scheduler`, `ema`,
            `swa`, the two loaders and the three functions are attributes too.
        device (torch.device): The device that it trains on.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        train_loader: Loader | None = None,
        val_loader: Loader | None = None,
        *,
        forward_fn: ForwardFn | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        metric_fn: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        scheduler: Any = None,
        ema: EMA | None = None,
        epochs: int | None = _ONE_EPOCH,
        early_stopping_patience: int | None = None,
        checkpoint_path: StrPath | None = None,
        run_dir: StrPath | None = None,
        save_every: int | None = None,
        device: torch.device | str | int | None = None,
        config: AcceleratorConfig | None = None,
        max_updates: int | None = None,
        val_every: int | None = None,
        log_every: int = 50,
        keep_last: int = 2,
        monitor: str = "val_loss",
        mode: str | None = None,
        min_delta: float = 0.0,
        resume: bool = True,
        swa: SWA | None = None,
    ) -> None:
        options = _C.TrainerConfig(
            epochs=None if epochs is _ONE_EPOCH else epochs,
            max_updates=max_updates,
            run_dir=None if run_dir is None else os.fspath(run_dir),
            checkpoint_path=None if checkpoint_path is None else os.fspath(checkpoint_path),
            save_every=save_every,
            val_every=val_every,
            log_every=log_every,
            keep_last=keep_last,
            early_stopping_patience=early_stopping_patience,
            monitor=monitor,
            mode=mode,
            min_delta=min_delta,
            resume=resume,
        )
        """The loop's options, as a `TrainerConfig`. They may be changed between runs."""
        for name, function in {
            "forward_fn": forward_fn,
            "loss_fn": loss_fn,
            "metric_fn": metric_fn,
        }.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, but got a {type(function).__name__}")
        if swa is not None and not isinstance(swa, SWA):
            raise TypeError(f"swa must be a stoker.SWA, but got a {type(swa).__name__}")

        self.accelerator = Accelerator(
            model, optimizer, config=config, scheduler=scheduler, ema=ema, device=device
        )
        self.model, self.optimizer, self.device = model, optimizer, self.accelerator.device
        self.scheduler, self.ema, self.swa = scheduler, ema, swa
        self.train_loader, self.val_loader = train_loader, val_loader
        self.forward_fn, self.loss_fn, self.metric_fn = forward_fn, loss_fn, metric_fn
        self._call_model = _model.default_forward(model, loss_fn is not None)
        self._sources: list[tuple[Loader, Source]] = []
        self._loggers: list[Logger] = []
        self._hooks = Hooks(self)
        self._native = _C.Trainer(
            self._hooks, self.accelerator._native, swa._native if swa else None, options
        )
        self.options = self._native.config()
        """The loop's options by their keywords, which may be changed between runs."""
        if swa:
            swa.optimizer = optimizer
        _model.wake_pretrained(model)

    @classmethod
    def add_on(cls, *add_ons: type[AddOnBase]) -> Any:
        """Return a subclass with these add-ons. Later ones wrap earlier ones."""
        combined: type[Trainer] = cls
        for add_on in add_ons:
            if not (isinstance(add_on, type) and issubclass(add_on, AddOnBase)):
                raise TypeError(
                    f"an add-on must be a class derived from AddOnBase, but got {add_on!r}"
                )
            applied = add_on.apply(combined)
            if not (isinstance(applied, type) and issubclass(applied, combined)):
                raise TypeError(
                    f"{add_on.__name__}.apply must return a subclass, but gave {applied!r}"
                )
            combined = applied
        return combined

    def fit(self) -> History:
        """Train up to `epochs` or `max_updates`, which count from the start of the run.

        The first call resumes from `run_dir`. To go on afterwards, raise a limit and call it again.

        Returns:
            The `history`.

        Raises:
            Terminated: On SIGTERM, after saving, if there is a `run_dir`. Ctrl-C saves too, and
                then raises `KeyboardInterrupt`.
            OSError: If the last checkpoint or the `checkpoint_path` could not be written.
        """
        return self._train(None, {})

    def run(
        self,
        n_epoch: int,
        loader: Loader,
        valid_loader: Loader | None = None,
        **aux_run_kwargs: Any,
    ) -> History:
        """Run the loop of `fit` on these loaders, for `n_epoch` more epochs.

        Other keywords go to `run_batch`, which a subclass must then override.
        """
        if aux_run_kwargs and not self._overrides("run_batch"):
            raise TypeError(
                f"nothing takes {sorted(aux_run_kwargs)}; override run_batch, or leave them out"
            )
        self.train_loader = loader
        self.val_loader = self.val_loader if valid_loader is None else valid_loader
        return self._train(n_epoch, aux_run_kwargs)

    def validate(self, loader: Loader | None = None) -> dict[str, float]:
        """Return the means of `test_step` over `loader`, by default the `val_loader`.

        Each is named `val_<name>`. It uses the EMA's weights if there is one.
        """
        source = self._source_of(self.val_loader if loader is None else loader)
        with closing(self._hooks.whole_set):
            return dict(self._native.validate(source.native))

    def inference(self, loader: Loader) -> list[Any]:
        """Return each batch's `predict_step`, on the CPU, with the weights that the model holds."""
        source = self._source_of(loader)
        with closing(self._hooks.whole_set):
            return self._native.inference(source.native)

    def load_best(self) -> None:
        """Put the best weights into the model, as they were validated."""
        self._native.load_best()

    def save(self, directory: StrPath, *, background: bool = False) -> None:
        """Write a checkpoint as `Accelerator.save` does, with the loop's own state."""
        self._native.save(directory, background)

    def load(self, directory: StrPath) -> None:
        """Restore a checkpoint, settings too. `fit` then goes on from it, not from `run_dir`."""
        if folder := transformers_run.find(directory):
            source = None if self.train_loader is None else self._source_of(self.train_loader)
            self._native.load_parts(self.accelerator._parts_in(folder, source), folder)
        else:
            self._native.load(directory)

    def register_state(self, name: str, obj: Any) -> None:
        """Add anything with `state_dict` and `load_state_dict` to the checkpoints.

        Loading a checkpoint that lacks it only warns.
        """
        self.accelerator.register_state(name, obj, required=False)

    def add_logger(self, logger: Logger) -> None:
        """Send the run's records to `logger` too."""
        if not isinstance(logger, Logger):
            raise TypeError(f"expected a stoker.loggers.Logger, but got a {type(logger).__name__}")
        self._native.add_logger(_C.Logger(logger))
        self._loggers.append(logger)

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """From a hook: add values to the log's record for this update."""
        self._native.log([(name, float(value)) for name, value in values.items()])

    def stop(self) -> None:
        """From a hook: end `fit` after this batch, as a limit would."""
        self._native.stop()

    def report(self) -> Report:
        """The Accelerator's report: what is on, and where the time went."""
        return self.accelerator.report()

    # The hooks of subclasses and add-ons. The steps only compute.

    def train_step(self, batch: Any) -> Mapping[str, Any]:
        """Hook: compute a training batch's loss. The Trainer runs backward and the update.

        Return a dict with `loss` and perhaps `count`. The means of its other numbers are logged.
        """
        return self._loss_of(self._forward(batch), batch)

    def test_step(self, batch: Any) -> Mapping[str, Any]:
        """Hook: compute a validation batch's dict. Each of its numbers becomes `val_<name>`."""
        output = self.train_step(batch) if self._has_only_steps() else self._forward(batch)
        if self.metric_fn is None:
            return self._loss_of(output, batch)
        step = self._loss_of(output, batch)
        with torch.autocast(self.device.type, enabled=False):
            wide = _tree.map_tensors(self._native.as_output, output)
            metrics = as_metrics(self.metric_fn(wide, batch), "metric_fn")
        if "count" in metrics:
            raise ValueError("metric_fn's 'count' would be taken for the batch's weight; rename it")
        return {**step, **metrics}

    def test_end(self) -> Mapping[str, SupportsFloat]:
        """Hook: after a validation's last batch, return metrics of the whole set, such as an F1."""
        return {}

    def predict_step(self, batch: Any) -> Any:
        """Hook: compute a batch's output for `inference`.

        By default it is the model's output, or if a subclass has its own steps, `test_step`'s dict.
        """
        return self.test_step(batch) if self._has_only_steps("test_step") else self._forward(batch)

    def run_batch(self, batch: Any, **kwargs: Any) -> Mapping[str, Any]:
        """Hook: train on a batch, and return `train_step`'s dict, detached.

        An override calls `super().run_batch`, and returns its dict.
        """
        self.accelerator.step(batch, self._step_on)
        return as_step(self.accelerator.last_output)

    def logging(self, step_dict: Mapping[str, Any]) -> None:
        """Hook: called with each training step's dict."""

    def on_fit_start(self) -> None:
        """Hook: called before the first batch, after any resume."""

    def on_validation(self, metrics: dict[str, float]) -> None:
        """Hook: called after each validation of a run, with its metrics."""

    def on_epoch_end(self, metrics: dict[str, float]) -> None:
        """Hook: called after each epoch, with its entry of the history."""

    def on_best(self) -> None:
        """Hook: called when the monitored value has improved."""

    def on_fit_end(self) -> None:
        """Hook: called when the run ends, unless that is by an exception."""

    @property
    def history(self) -> History:
        """Lists of `train_loss`, `val_loss`, `lr` and `val_<metric>`, with an entry for each epoch.

        An epoch that is under way has an entry too.
        """
        return self._native.history()

    @property
    def epoch(self) -> int:
        """The number of complete epochs."""
        return self._native.epoch

    @property
    def updates(self) -> int:
        """The number of optimizer updates so far."""
        return self.accelerator.updates

    @property
    def best(self) -> Best | None:
        """The best monitored value so far, or None."""
        best = self._native.best()
        return Best(*best) if best else None

    @property
    def stopped_early(self) -> bool:
        """Whether early stopping has ended the run."""
        return self._native.stopped_early

    @property
    def epochs(self) -> int | None:
        """The limit on epochs. By default 1, or with `max_updates`, None. It may be set."""
        epochs: int | None = self.options.epochs
        return 1 if epochs is None and self.max_updates is None else epochs

    @epochs.setter
    def epochs(self, epochs: int | None) -> None:
        self.options.epochs = epochs

    @property
    def max_updates(self) -> int | None:
        """The limit on updates, or None. It may be set."""
        limit: int | None = self.options.max_updates
        return limit

    @max_updates.setter
    def max_updates(self, limit: int | None) -> None:
        self.options.max_updates = limit

    def _train(self, epochs: int | None, run_kwargs: dict[str, Any]) -> History:
        if self.train_loader is None:
            raise ValueError("the Trainer has no train_loader; pass one, or call run()")
        training = self._source_of(self.train_loader)
        validation = None if self.val_loader is None else self._source_of(self.val_loader)
        self._sources = [pair for pair in self._sources if pair[1] in (training, validation)]
        self._hooks.run_kwargs = run_kwargs
        self.accelerator._source = training
        interrupts = stopping.first_interrupt_noted() if self.options.run_dir else nullcontext()
        with closing(self._hooks.whole_set), interrupts:
            stopped_by = self._native.train(
                epochs, training.native, validation.native if validation else None
            )
            if stopped_by:
                stopping.raise_for(stopped_by)
        return self.history

    def _source_of(self, loader: Loader | None) -> Source:
        """The same for the same loader, so that a run keeps its place from call to call."""
        for known, source in self._sources:
            if known is loader:
                return source
        source = source_for(loader, self.accelerator.config.turbo_dataloader)
        if loader is not None and (loader is self.train_loader or loader is self.val_loader):
            self._sources.append((loader, source))
        return source

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Trainer, method)

    def _has_only_steps(self, *others: str) -> bool:
        has_functions = self.forward_fn is not None or self.loss_fn is not None
        return not has_functions and any(map(self._overrides, ("train_step", *others)))

    def _forward(self, batch: Any) -> Any:
        return (self._call_model if self.forward_fn is None else self.forward_fn)(self.model, batch)

    def _loss_of(self, output: Any, batch: Any) -> Mapping[str, Any]:
        return as_step(output if self.loss_fn is None else self.loss_fn(output, batch))

    def _step_on(self, _: nn.Module, batch: Any) -> Any:
        step = self.train_step(batch)
        if type(step) is dict and len(step) == 1 and "loss" in step:
            return step["loss"]  # Bare, it takes less time to pass through the Accelerator.
        for name, value in (step := as_step(step)).items():
            if is_of_whole_set(value):
                raise TypeError(
                    f"train_step's {name!r} is a metric of a whole set; return its value for this "
                    "batch, or leave it to test_step or metric_fn"
                )
        return step
