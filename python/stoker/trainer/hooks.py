"""Between the engine's loop, which sees lists of tensors, and a Trainer's own methods."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stoker import _C, _surroundings, _tree
from stoker._counting import Counter
from stoker._data import Source
from stoker.trainer.results import WholeSetMetrics, as_metrics, as_step

if TYPE_CHECKING:
    from stoker.trainer.base import Trainer


class Hooks:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer: Trainer = weakref.proxy(trainer)
        self.training: Source
        self.evaluated: Source | None = None
        self.run_kwargs: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self.whole_set = WholeSetMetrics()
        self._counter = Counter(trainer.model, warns=True)
        self._step: Any = None

    def run_batch(self, leaves: list[Tensor]) -> Any:
        self._step = self.trainer.run_batch(self.training.as_given(leaves), **self.run_kwargs)
        return self._step

    def logging(self) -> None:
        step, self._step = self._step, None
        self.trainer.logging(step)

    def train_step(self, leaves: list[Tensor]) -> None:
        self._evaluate(self.trainer.train_step, self.training.rebuilt(leaves))

    def test_step(self, leaves: list[Tensor]) -> Any:
        batch = self._evaluated_batch(leaves)
        step, count = self._counter.call(
            lambda: as_step(self._evaluate(self.trainer.test_step, batch)), batch
        )
        self.whole_set.note(step)
        return step if count is None else {**step, "count": count}

    def test_end(self) -> list[tuple[str, float]]:
        values = self.whole_set.compute(self.trainer.accelerator)
        self.whole_set.reset()
        values |= as_metrics(self.trainer.test_end(), "test_end")
        return [(name, float(value)) for name, value in values.items()]

    def predict_step(self, leaves: list[Tensor]) -> None:
        output = self._evaluate(self.trainer.predict_step, self._evaluated_batch(leaves))
        as_output = self.trainer._native.as_output
        self.outputs.append(_tree.map_tensors(lambda leaf: as_output(leaf).cpu(), output))
        if _C.has_forward_snapshot():  # A GPU's budget is tested after the pass.
            _C.add_to_forward_snapshot([], self.outputs.pop)

    def _evaluate(self, step: Callable[[Any], Any], batch: Any) -> Any:
        _surroundings.keep(self.trainer.model, step, batch)
        return step(batch)

    def _evaluated_batch(self, leaves: list[Tensor]) -> Any:
        assert self.evaluated is not None
        return self.evaluated.rebuilt(leaves)
