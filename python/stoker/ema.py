"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn

from stoker import _C, _model
from stoker._types import check_state_of


class EMA:
    """An exponential moving average of a model's parameters and buffers.

    It starts as a copy of them in fp32, and keeps `average += (1 - decay) * (weight - average)`.
    Integer buffers and masks are copied. Handed to an Accelerator, it moves with each update.

    Args:
        device: Where the averages are kept. By default, with the weights.
        warmup: Limits the decay of update n to `(1 + n) / (10 + n)`, so that the first weights soon
            fade.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        *,
        device: torch.device | str | None = None,
        warmup: bool = True,
    ) -> None:
        _model.check_initialised(model)
        self.model = model
        self._device = None if device is None else torch.device(device)
        self._native = _C.EMA(model, decay, self._device, warmup)

    @property
    def decay(self) -> float:
        """The decay after any warm-up. It may be set."""
        return self._native.decay

    @decay.setter
    def decay(self, decay: float) -> None:
        self._native.decay = decay

    @property
    def warmup(self) -> bool:
        """Whether the decay warms up."""
        return self._native.warmup

    @property
    def updates(self) -> int:
        """How often the average has moved."""
        return self._native.updates

    def update(self) -> None:
        """Move the average towards the weights. Does nothing while an Accelerator has this EMA."""
        self._native.update()

    @contextmanager
    def average_parameters(self) -> Iterator[None]:
        """Within the `with`, the model holds the averages in place of its weights."""
        with closing(self._native.swap()):
            yield

    def __getstate__(self) -> tuple[nn.Module, dict[str, Any], torch.device | None]:
        return self.model, self.state_dict(), self._device

    def __setstate__(self, state: tuple[nn.Module, dict[str, Any], torch.device | None]) -> None:
        EMA.__init__(self, state[0], device=state[2])
        self.load_state_dict(state[1])

    def state_dict(self) -> dict[str, Any]:
        """A dict of `decay`, `updates`, `warmup`, and the live `averages` by name."""
        averages = dict(self._native.averages())
        return {
            "decay": self.decay,
            "updates": self.updates,
            "warmup": self.warmup,
            "averages": averages,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a state. Changes nothing unless every name and shape fits."""
        check_state_of("EMA", state, {"decay", "updates", "averages"})
        averages, warmup = list(state["averages"].items()), state.get("warmup", False)
        self._native.load(state["decay"], state["updates"], averages, warmup)
