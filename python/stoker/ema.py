"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from torch import nn

from stoker import _C


class EMA:
    """Keeps `average += (1 - decay) * (weight - average)` for each parameter, in fp32.

    It starts as a copy of the weights. Handed to an Accelerator, it moves with each update.
    """

    def __init__(self, model: nn.Module, decay: float = 0.9999) -> None:
        self.model = model
        self._native = _C.EMA(model, decay)

    @property
    def decay(self) -> float:
        return self._native.decay

    @decay.setter
    def decay(self, decay: float) -> None:
        self._native.decay = decay

    @property
    def updates(self) -> int:
        """How often the average has moved."""
        return self._native.updates

    def update(self) -> None:
        """Move the average. Does nothing while an Accelerator has this EMA."""
        self._native.update()

    @contextmanager
    def average_parameters(self) -> Iterator[None]:
        """Within the block, the model holds the averages in place of its weights."""
        with closing(self._native.swap()):
            yield

    def __getstate__(self) -> tuple[nn.Module, dict[str, Any]]:
        return self.model, self.state_dict()

    def __setstate__(self, state: tuple[nn.Module, dict[str, Any]]) -> None:
        EMA.__init__(self, state[0])
        self.load_state_dict(state[1])

    def state_dict(self) -> dict[str, Any]:
        """`decay`, `updates`, and `averages` by parameter name."""
        averages = dict(self._native.averages())
        return {"decay": self.decay, "updates": self.updates, "averages": averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Changes nothing unless every name and shape fits."""
        if missing := {"decay", "updates", "averages"} - state.keys():
            raise ValueError(f"the EMA state lacks {sorted(missing)}; pass an EMA's state_dict()")
        self._native.load(state["decay"], state["updates"], list(state["averages"].items()))
