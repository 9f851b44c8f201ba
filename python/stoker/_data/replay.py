"""Reads an iterable so that a later process can read the same, whatever it draws at random."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from stoker import _C, _random
from stoker._data.inspection import generators_in, samplers_of
from stoker._data.source import PythonSource

_INDEX_LISTS = (list, range, torch.Tensor)


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class Reading:
    """One pass, read a chunk at a time.

    The first chunk draws from the global generators as a plain loop would, which is where loaders
    shuffle. For each later one they are borrowed and seeded, since training has drawn from them
    meanwhile.
    """

    def __init__(self, open_pass: Callable[[], Iterator[Any]], epoch: int, chunk: int) -> None:
        self._seed = _C.derive_seed(draw_seed(torch.default_generator.clone_state()), epoch + 1)
        self._items, self._chunk = open_pass(), chunk
        self._ready: deque[Any] = deque()
        self.taken = 0
        self.is_drained = False

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        if not self._ready and not self.is_drained:
            self._read_chunk()
        if not self._ready:
            raise StopIteration
        self.taken += 1
        return self._ready.popleft()

    def ends_before(self, item: int) -> bool:
        return self.is_drained and self.taken + len(self._ready) <= item

    def _read_chunk(self) -> None:
        generators = _random.global_generators() if self.taken else {}
        with _random.borrowed(generators):
            _random.reseed(generators, _C.derive_seed(self._seed, self.taken))
            self._ready.extend(islice(self._items, self._chunk))
        self.is_drained = len(self._ready) < self._chunk


class Replayed(PythonSource):
    """A source that takes a pass up again from how the generators stood at its start."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self._loader = loader
        self._at_start: dict[str, Any] = {}

    def _own_generators(self) -> dict[str, Any]:
        return generators_in(self._loader)

    def _read(
        self,
        open_pass: Callable[[], Iterator[Any]],
        epoch: int,
        first: int,
        chunk: int,
        *,
        is_in_place: bool = False,
    ) -> Reading:
        """From item `first` on. A pass that `is_in_place` opens there by itself."""
        own = self._own_generators()
        everything = _random.global_generators() | own
        if first == 0:
            self._at_start = _random.states_of(everything)
            return Reading(open_pass, epoch, chunk)
        present = _random.states_of(own)
        with _random.borrowed(_random.global_generators()):
            _random.set_states(everything, self._at_start)
            reading = Reading(open_pass, epoch, chunk)
            deque(islice(reading, 0 if is_in_place else first), maxlen=0)
        reading.taken = first
        # Otherwise the replay has left them where the rest of the pass needs them.
        if is_in_place or reading.is_drained:
            _random.set_states(own, present)
        return reading

    def fingerprint(self) -> str:
        """A DistributedSampler and its kin know their rank, and a subset its samples."""
        ranks = [getattr(sampler, "rank", None) for sampler in samplers_of(self._loader)]
        indices = getattr(getattr(self._loader, "dataset", None), "indices", ())
        first = [int(index) for index in indices[:8]] if isinstance(indices, _INDEX_LISTS) else []
        return f"{self.signature()} {[rank for rank in ranks if isinstance(rank, int)]} {first}"

    def generators(self) -> dict[str, Any]:
        return _random.states_of(self._own_generators())

    def set_generators(self, states: dict[str, Any]) -> None:
        _random.set_states(self._own_generators(), states)
