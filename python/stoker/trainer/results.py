"""Finds the loss and the metrics in what a Trainer's functions return."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoker.accelerator import Accelerator


def as_step(result: Any) -> Mapping[str, Any]:
    """A loss, `(loss, count)`, a dict, or something with `.loss`, as a dict."""
    if isinstance(result, Tensor):
        return {"loss": result}
    if isinstance(result, (dict, Mapping)):
        return result
    if isinstance(getattr(result, "loss", None), Tensor):
        return {"loss": result.loss}
    if isinstance(result, (tuple, list)) and len(result) == 2:
        return {"loss": result[0], "count": result[1]}
    raise TypeError(
        f"expected a loss, (loss, count), a dict with 'loss' or something with .loss, but got a "
        f"{type(result).__name__}; return one of those, or pass a loss_fn"
    )


def is_of_whole_set(value: Any) -> bool:
    """Whether it gathers batches and has a value at their end, as torchmetrics' metrics do."""
    return hasattr(value, "compute") and hasattr(value, "reset")


def as_metrics(result: Any, source: str) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        raise TypeError(f"{source} must return a dict, but gave a {type(result).__name__}")
    metrics = {}
    for name, value in result.items():
        try:
            if is_of_whole_set(value):
                metrics[name] = value
            else:
                metrics[name] = value.reshape(()) if isinstance(value, Tensor) else float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{source}'s {name!r} must be one number; take its mean") from error
    return metrics


class WholeSetMetrics:
    """The metrics that a validation's steps have returned as objects."""

    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}

    def note(self, step: Mapping[str, Any]) -> None:
        self._metrics |= {name: value for name, value in step.items() if is_of_whole_set(value)}

    def compute(self, accelerator: Accelerator) -> dict[str, Any]:
        """A collection's values go by its own names."""
        if accelerator.data_ranks > 1:
            self._check_can_sync(accelerator)
        values: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            value = metric.compute()
            values |= value if isinstance(value, Mapping) else {name: value}
        return as_metrics(values, "compute()")

    def close(self) -> None:
        """Resets them, after a validation or one that was cut short."""
        while self._metrics:
            self._metrics.popitem()[1].reset()

    def _check_can_sync(self, accelerator: Accelerator) -> None:
        if not dist.is_available() or not dist.is_initialized():
            if self._metrics:
                raise ValueError(
                    f"{list(self._metrics)} would be of this rank's batches alone; call "
                    "torch.distributed.init_process_group(), by which torchmetrics joins the ranks"
                )
        elif accelerator.gather_for_metrics(torch.tensor(len(self._metrics))).unique().numel() > 1:
            raise ValueError(
                "a rank had no batch to validate, and so cannot join the others' metrics; give the "
                "val_loader at least as many batches as there are ranks"
            )
