"""The Accelerator: a model's training step on Stoker's tuned path."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker import _C, _scheduler, _tree
from stoker._C import AcceleratorConfig, LossScaleConfig
from stoker.ema import EMA
from stoker.precision import DynamicLossScale, check_loss_scale_config
from stoker.report import OpUse, Report

ForwardFn = Callable[[Any, Any], Any]


def config_or_default(config: AcceleratorConfig | None) -> AcceleratorConfig:
    if config is None:
        return AcceleratorConfig()
    if not isinstance(config, AcceleratorConfig):
        raise TypeError(f"config must be an AcceleratorConfig, but got a {type(config).__name__}")
    return config


class Accelerator:
    """Runs training steps of `model` and `optimizer`, which stay true and usable.

    The model is moved to `device`, by default the best one present. A `scheduler` or `ema` is
    stepped with each update; stepping it by hand as well does nothing. An exception or Ctrl-C in
    any method discards the open accumulation window and leaves the Accelerator usable.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: Iterable[Any] | None = None,
        config: AcceleratorConfig | None = None,
        *,
        scheduler: Any = None,
        ema: EMA | None = None,
        device: torch.device | str | int | None = None,
        loss_scale: LossScaleConfig | None = None,
    ) -> None:
        if loader is not None and not (isinstance(loader, Iterable) or hasattr(loader, "__len__")):
            raise TypeError(
                f"the loader must be iterable, but got a {type(loader).__name__}; "
                "a config is passed as config="
            )
        if ema is not None and not isinstance(ema, EMA):
            raise TypeError(f"ema must be a stoker.EMA, but got a {type(ema).__name__}")
        check_loss_scale_config(loss_scale)
        if scheduler is not None:
            _scheduler.check_usable(scheduler, optimizer)
        self._config = config_or_default(config).replace()
        self._model, self._optimizer, self._loader = model, optimizer, loader
        self._scheduler, self._ema = scheduler, ema
        self._step_scheduler = _scheduler.driver_for(scheduler, self._config.scheduler_interval)
        self._native = _C.Accelerator(
            model,
            optimizer,
            self._config,
            self._step_scheduler,
            ema._native if ema else None,
            None if device is None else torch.device(device),
            loss_scale,
        )
        self._output_dtype = self._native.output_dtype()
        if self._step_scheduler:
            _scheduler.hand_over(scheduler, self._step_scheduler)
        self.last_output: Any = None
        """What the latest step's `forward_fn` returned, detached."""

    def step(self, batch: Any, forward_fn: ForwardFn) -> Tensor:
        """Run forward and backward on `batch`, and update if that fills the window.

        `forward_fn(model, batch)` returns a mean loss, `(mean loss, count)`, or a dict with `loss`
        and perhaps `count`. Micro-batches are weighted by count, which by default is the leading
        size of the batch's first tensor. Returns the loss, detached and unscaled.
        """

        def forward(moved: list[Tensor]) -> Any:
            output = forward_fn(self._model, _tree.with_tensors(batch, moved))
            self.last_output = _tree.map_tensors(Tensor.detach, output)
            if self._output_dtype:
                self.last_output = _tree.map_tensors(self._native.cast_output, self.last_output)
            return output

        self.last_output = None
        try:
            return self._native.step(_tree.tensors_of(batch), forward)
        except BaseException:
            self._native.discard()
            raise

    def backward(self, loss: Tensor, count: float | Tensor = 1, retain_graph: bool = False) -> None:
        """The first half of `step`, for a mean loss that was computed inside `scope()`."""
        try:
            self._native.backward(loss, count, retain_graph)
        except BaseException:
            self._native.discard()
            raise

    def update(self) -> None:
        """The second half of `step`: update weights, schedule and EMA if the window is full."""
        self._native.update()

    def flush(self) -> None:
        """Update on whatever the window holds."""
        self._native.flush()

    def end_epoch(self) -> None:
        """Flush, and step a scheduler whose interval is the epoch. `dataloader` calls this."""
        self._native.end_epoch()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Stoker's kernels and precision for any other code on this thread, such as evaluation."""
        with closing(self._native.scope()):
            yield

    def report(self) -> Report:
        """What is on, what fell back and why, and which ops took Stoker's kernels."""
        notes = []
        if self._scheduler is not None and not self._step_scheduler:
            notes.append(("scheduler", "not stepped; it needs your metric, so step it yourself"))
        if self._loader is not None:
            notes.append(("loader", "used as given; turbo_dataloader is not applied"))
        text, features, ops = self._native.report(notes)
        report = Report(text)
        report.features = dict(features)
        report.ops = {use[0]: OpUse(*use[1:]) for use in ops}
        return report

    @property
    def dataloader(self) -> "Epochs":
        """The loader. The end of each pass closes a short window."""
        if self._loader is None:
            raise ValueError("this Accelerator has no loader; pass one as its third argument")
        return Epochs(self._loader, self.end_epoch)

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def config(self) -> AcceleratorConfig:
        """A copy of the options in force."""
        return self._config.replace()

    @property
    def device(self) -> torch.device:
        return self._native.device

    @property
    def loss_scale(self) -> DynamicLossScale | None:
        """None unless the loss is scaled: in fp16, or when a `loss_scale` was handed in."""
        native = self._native.loss_scale()
        return DynamicLossScale._of(native) if native else None

    @property
    def updates(self) -> int:
        """Updates that were applied."""
        return self._native.updates

    @property
    def skipped(self) -> int:
        """Updates that were skipped because a gradient was not finite."""
        return self._native.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of the latest window's mean gradient, before clipping."""
        return self._native.grad_norm


class Epochs:
    """A loader that reports the end of each pass."""

    def __init__(self, loader: Any, on_end: Callable[[], None]) -> None:
        self._loader, self._on_end = loader, on_end

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader
        self._on_end()

    def __len__(self) -> int:
        return len(self._loader)
