"""Tells the engine what only Python can about a batch's count."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stoker import _C, _tree


def _takes_labels(kind: type) -> bool:
    forward = inspect.getattr_static(kind, "forward")
    return inspect.isfunction(forward) and "labels" in inspect.signature(forward).parameters


def _predicts_next_label(module: Any) -> bool:
    """As Transformers' decoders do."""
    return hasattr(module, "generate") and not getattr(
        getattr(module, "config", None), "is_encoder_decoder", True
    )


def _outline(batch: Any) -> Any:
    """Its tensors in plain dicts and lists, with None for anything else."""
    if isinstance(batch, Tensor):
        return batch
    if isinstance(batch, PackedSequence):
        return batch.data
    if isinstance(batch, (list, tuple)):
        return [_outline(entry) for entry in batch]
    return {key: _outline(entry) for key, entry in _tree.entries(batch).items()} or None


def with_count(output: Any, count: float | None) -> Any:
    """A forward function's result for the engine, which refuses one that has no loss."""
    if count is not None and isinstance(output, Tensor):
        return {"loss": output, "count": count}
    has_loss = isinstance(output, Mapping) and "loss" in output
    return {**output, "count": count} if count is not None and has_loss else output


class Counter:
    """Finds the default count of forward passes. If it `warns`, it does so of guesses."""

    def __init__(self, model: nn.Module, warns: bool = False) -> None:
        of_each_kind = {type(module): module for module in model.modules()}
        with_labels = [module for kind, module in of_each_kind.items() if _takes_labels(kind)]
        self._is_from_labels = bool(with_labels)
        self._shifts_labels = any(map(_predicts_next_label, with_labels))
        self._guessed = _C.GuessedCounts() if warns else None

    def call(self, forward: Callable[[], Any], batch: Any) -> tuple[Any, float | None]:
        """What `forward` returns, and the count unless that has its own."""
        return _C.counted(
            forward, lambda: self._outline(batch), self._is_from_labels, self._guessed
        )

    def _outline(self, batch: Any) -> Any:
        if not isinstance(batch, Tensor) and not _tree.is_container(batch):
            attributes = _tree.attributes_of(batch).items()
            return {name: value for name, value in attributes if isinstance(value, Tensor)}
        outline = _outline(batch)
        labels = outline.get("labels") if isinstance(outline, dict) else None
        if self._shifts_labels and isinstance(labels, Tensor) and labels.dim() > 1:
            outline["labels"] = labels[..., 1:]  # For compiled code, whose loss cannot be watched.
        return outline
