"""Sources that can make their latest batches again, for a loop that is not Stoker's.

Such a loop may hold batches that it has read ahead, and it tells the loader its epochs itself.
"""

import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from stoker import _C, _random
from stoker._data import workers
from stoker._data.digest import sampled_digest
from stoker._data.epochs import Epochs
from stoker._data.indexed import Indexed
from stoker._data.replay import Saved
from stoker._data.streamed import Streamed


class _Untold(Epochs):
    def __init__(self) -> None:
        super().__init__([])

    def told(self, listener: object, epoch: int) -> int:
        return -1


class RewindingIndexed(Indexed):
    """Notes what each of its latest `depth` batches was made from."""

    def __init__(self, loader: Any, depth: int) -> None:
        super().__init__(loader)
        self._epochs = _Untold()
        self._recipes: deque[Saved] = deque(maxlen=depth)
        self._drawn_from: dict[str, Any] = {}
        self._to_draw_from: dict[str, Any] = {}

    def begin(self, epoch: int) -> None:
        if self._persists() and self._pool is not None:
            self._finish_prefetched()
        self._recipes.clear()
        self.open(epoch, 0)

    def _finish_prefetched(self) -> None:
        """In an epoch that was cut short, they still draw from their workers' generators."""
        self._keys.of_epoch = iter(())
        for _, left in self._batches or ():
            self._worker_states[left.worker] = left.states

    def next(self) -> Any:
        worker_states = list(self._worker_states)
        batch = super().next()
        made_from = {"workers": worker_states, "generators": self._drawn_from}
        self._recipes.append(made_from | {"digest": sampled_digest(batch, 0)})
        return batch

    def _fetch_here(self, fetcher: workers.Fetcher, key: workers.Key) -> tuple[Any, None]:
        if self._to_draw_from.keys() - self._all_generators().keys():
            super()._fetch_here(fetcher, key)  # A first batch may make a generator.
            self._paths = None
        generators = self._all_generators()
        _random.set_states(generators, self._to_draw_from)
        self._drawn_from, self._to_draw_from = _random.packed_states_of(generators), {}
        return super()._fetch_here(fetcher, key)

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"recipes": list(self._recipes)}

    def take_up(self, epoch: int, position: int, saved: Saved) -> list[Any]:
        """Gives the latest batches before `position`, and goes on after them."""
        recipes = saved["recipes"]
        self.load_state_dict({**saved, "workers": recipes[0]["workers"]} if recipes else saved)
        self._recipes.clear()
        batches = []
        with _random.borrowed(_random.global_generators()):
            self._go_back_to(epoch, position - len(recipes))
            for recipe in recipes:
                self._to_draw_from = recipe["generators"]
                batches += self.advance()[0]
        if [each["digest"] for each in self._recipes] != [each["digest"] for each in recipes]:
            _C.warn_of_inexact_resume("made again, the latest batches were not the same")
        return batches


class RewindingStreamed(Streamed):
    def __init__(self, loader: Any, depth: int) -> None:
        super().__init__(loader)
        self._epochs, self._depth = _Untold(), depth
        self._between_landmarks = max(self._between_landmarks, depth)
        self._has_loaded_own = False

    def begin(self, epoch: int) -> None:
        self.open(epoch, 0)

    def _load_own(self, own: list[Any]) -> None:
        super()._load_own(own)
        self._has_loaded_own |= bool(own)

    def _open_at_start(self, epoch: int, own: list[Any]) -> Iterator[Any]:
        # Hugging Face's streams go back to a loaded state in every pass until `set_epoch`.
        kind: Any = getattr(sys.modules.get("datasets"), "IterableDataset", ())
        if not isinstance(self._holder, kind):
            return super()._open_at_start(epoch, own)
        if self._has_loaded_own:
            self._holder.load_state_dict(None)
        return super()._open_at_start(epoch, [])

    def take_up(self, epoch: int, position: int, saved: Saved) -> list[Any]:
        """Gives the latest batches before `position`, and goes on after them."""
        self.load_state_dict(saved)
        self._go_back_to(epoch, max(position - self._depth, 0))
        assert self._reading is not None
        return list(islice(self._reading, len(self._reading.again)))
