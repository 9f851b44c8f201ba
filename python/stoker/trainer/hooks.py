"""What the engine's loop calls, around a Trainer's own methods."""

import weakref
from collections.abc import Callable
from typing import Any

from stoker import _surroundings, _tree
from stoker._counting import Counter
from stoker.trainer.results import WholeSetMetrics, as_metrics, as_step


class Hooks:
    def __init__(self, trainer: Any) -> None:
        self.trainer = weakref.proxy(trainer)
        self.run_kwargs: dict[str, Any] = {}
        self.whole_set = WholeSetMetrics()
        self._counter = Counter(trainer.model, warns=True)

    def run_batch(self, batch: Any) -> Any:
        return self.trainer.run_batch(batch, **self.run_kwargs)

    def train_step(self, batch: Any) -> None:
        """For SWA's BatchNorm statistics."""
        self._evaluate(self.trainer.train_step, batch)

    def test_step(self, batch: Any) -> Any:
        step, count = self._counter.call(
            lambda: as_step(self._evaluate(self.trainer.test_step, batch)), batch
        )
        self.whole_set.note(step)
        return step if count is None else {**step, "count": count}

    def test_end(self) -> list[tuple[str, float]]:
        values = self.whole_set.compute(self.trainer.accelerator)
        self.whole_set.close()
        values |= as_metrics(self.trainer.test_end(), "test_end")
        return [(name, float(value)) for name, value in values.items()]

    def predict_step(self, batch: Any) -> Any:
        """Leaves nothing on the device, since the output is kept to the end."""
        as_output = self.trainer._native.as_output
        output = self._evaluate(self.trainer.predict_step, batch)
        return _tree.map_tensors(lambda leaf: as_output(leaf).cpu(), output)

    def _evaluate(self, step: Callable[[Any], Any], batch: Any) -> Any:
        _surroundings.keep(self.trainer.model, step, batch)
        return step(batch)
