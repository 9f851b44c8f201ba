"""A stream's persistent workers, whose generators run on from one pass to the next."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import _C
from stoker._data import workers
from stoker._data.digest import digest_of


class PersistentWorkers:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._birth: torch.Tensor | None = None
        self._at_start: dict[int, workers.States] = {}
        self._at_end: dict[int, workers.States] = {}
        self._pool: DataLoader[Any] | None = None
        self._pool_began_at: tuple[int, int] | None = None
        self._is_loaded = False

    def iterate(self, epoch: int, settings: _C.DataSettings) -> Iterator[Any]:
        """A pass, from where the last has left the generators."""
        if self._birth is None:
            self._birth = workers.draw_birth(self._loader)
        self._at_start, self._at_end = self._at_end, dict(self._at_end)
        place = (epoch, digest_of([self._birth, self._at_start]))
        # The same workers begin the same pass again, which shows if they carry anything else.
        is_elsewhere = self._is_loaded and (place != self._pool_began_at or not self._at_start)
        if self._pool is None or is_elsewhere:
            self._streamer = workers.Streamer(self._loader, epoch, self._at_start)
            count = self._loader.num_workers
            self._pool = workers.pool(self._streamer, self._loader, settings, count, self._birth)
            self._pool_began_at = place
        self._is_loaded = False
        self._streamer.epoch.fill_(epoch)
        return _batches_among(iter(self._pool), self._at_end)

    def state_dict(self) -> dict[str, Any]:
        return {"birth": self._birth, "at_start": self._at_start, "at_end": dict(self._at_end)}

    def load_state_dict(self, state: Mapping[str, Any], *, is_new_pass: bool) -> None:
        self._birth, self._is_loaded = state["birth"], True
        self._at_end = state["at_end" if is_new_pass else "at_start"]


def _batches_among(items: Iterator[Any], at_end: dict[int, workers.States]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, workers.Left):
            at_end[item.worker] = item.states
        else:
            yield item
