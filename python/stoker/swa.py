"""Stochastic weight averaging."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoker import _C, _model, _tree
from stoker._types import check_state_of


def _call_on_inputs(model: nn.Module, batch: Any) -> Any:
    for dtype in {weight.dtype for weight in model.parameters()} & {torch.bfloat16, torch.float16}:
        batch = _C.cast_floats(batch, dtype)
    return _model.default_forward(model, has_loss_fn=True)(model, batch)


class SWA:
    """Stochastic weight averaging: the plain mean of a model's weights over its last epochs.

    Args:
        swa_start_epoch: The first epoch whose weights join the mean.
        swa_lr: The learning rate from then on.
        device: Where the mean is kept. By default, with the weights.
    """

    def __init__(
        self,
        model: nn.Module,
        swa_start_epoch: int,
        swa_lr: float,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        _model.check_initialised(model)
        self.model = model
        self._settings = swa_start_epoch, swa_lr, device
        self.optimizer: Optimizer | None = None
        self._native = _C.SWA(
            model, swa_start_epoch, swa_lr, None if device is None else torch.device(device)
        )

    @property
    def count(self) -> int:
        """How many sets of weights the mean is over."""
        return self._native.count

    def attach_optimizer(self, optimizer: Optimizer) -> None:
        """Name the optimizer whose learning rate `update` sets."""
        self._native.attach_optimizer(optimizer)
        self.optimizer = optimizer

    def update(self, epoch: int) -> None:
        """Call after each epoch. From `swa_start_epoch` on, it adds the weights to the mean.

        It then also sets the attached optimizer's learning rate to `swa_lr`.
        """
        self._native.update(epoch)

    def finalize(
        self,
        loader: Iterable[Any] | None = None,
        forward_fn: Callable[[Any, Any], object] = _call_on_inputs,
    ) -> None:
        """Put the mean into the model, and measure BatchNorm's statistics anew on any `loader`.

        `forward_fn(model, batch)` runs each batch. By default the model is called as a Trainer with
        a `loss_fn` calls it. If anything fails, the model is left as it was.
        """

        def run(announce: Callable[[Any], None]) -> None:
            device = next(self.model.buffers()).device
            for batch in () if loader is None else loader:
                announce(batch)
                forward_fn(self.model, _tree.map_tensors(lambda leaf: leaf.to(device), batch))

        self._native.finalize(None if loader is None else run)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.model, self.optimizer, self._settings, self.state_dict()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, optimizer, (start, lr, device), saved = state
        SWA.__init__(self, model, start, lr, device=device)
        self.load_state_dict(saved)
        if optimizer:
            self.attach_optimizer(optimizer)

    def state_dict(self) -> dict[str, Any]:
        """A dict of `count`, and the live `averages` by name."""
        return {"count": self.count, "averages": dict(self._native.averages())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a state. Changes nothing unless every name and shape fits."""
        check_state_of("SWA", state, {"count", "averages"})
        self._native.load(state["count"], list(state["averages"].items()))
