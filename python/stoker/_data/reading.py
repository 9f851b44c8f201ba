"""Reads an iterable as a plain loop would, and so that a later process can read the same."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from stoker import _C, _random
from stoker._data.digest import sampled_digest


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _state_of(generator: Any) -> Any:
    """In the form that is quickest to get and to compare."""
    if isinstance(generator, torch.Generator):
        return _C.Twister.of(generator)
    if generator is random:
        return random.getstate()
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    normal = state["gauss"] if state["has_gauss"] else None
    return state["state"]["key"].tobytes(), state["state"]["pos"], normal


def _as_twister(generator: Any, state: Any) -> _C.Twister:
    if generator is random:
        return _C.Twister(state[1][:-1], state[1][-1], state[2])
    if isinstance(state, tuple):
        return _C.Twister(memoryview(state[0]).cast("I").tolist(), *state[1:])
    twister: _C.Twister = state
    return twister


def _put(generator: Any, twister: _C.Twister) -> None:
    normal = twister.normal
    if isinstance(generator, torch.Generator):
        twister.put_in(generator)
    elif generator is random:
        random.setstate((random.Random.VERSION, (*twister.words, twister.used), normal))
    else:
        generator.set_state(
            ("MT19937", twister.words, twister.used, normal is not None, normal or 0)
        )


class Draws:
    """Where training had left the global generators before each read that drew from them."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._logs = {name: _C.DrawLog(saved.get(name)) for name in ("torch", "python", "numpy")}

    def noting(self, read: int, take: Callable[[], None]) -> None:
        generators = _random.global_generators()
        before = {name: _state_of(generator) for name, generator in generators.items()}
        take()
        for name, generator in generators.items():
            if (after := _state_of(generator)) != before[name]:
                both = (_as_twister(generator, state) for state in (before[name], after))
                self._logs[name].note(read, *both)

    def recall(self, read: int) -> None:
        for name, log in self._logs.items():
            if log.has(read) and (generator := _random.global_generators().get(name)):
                _put(generator, log.recall(read, _as_twister(generator, _state_of(generator))))

    def state_dict(self) -> dict[str, Any]:
        return {name: log.state_dict() for name, log in self._logs.items()}


class Reading:
    """One epoch, with a digest of what has been taken from it.

    Each item is read when it is asked for, and draws from the global generators in turn with
    training. From item `seeded_from` on, they are read a chunk at a time, for which the generators
    are borrowed and seeded, so that training has no bearing on them. The first read is never
    seeded, since that is where loaders shuffle.
    """

    def __init__(
        self,
        open_epoch: Callable[[], Iterator[Any]],
        epoch: int,
        chunk: int,
        saved: Mapping[str, Any],
    ) -> None:
        self.seeded_from: int | None = saved.get("seeded_from", 0)
        self._draws = Draws(saved.get("draws", {}))
        self._seed = _C.derive_seed(draw_seed(torch.default_generator.clone_state()), epoch + 1)
        self._items, self._chunk = open_epoch(), chunk
        self._at_first_read: Mapping[str, Any] = saved.get("at_first_read", {})
        self._ready: deque[Any] = deque()
        self.again: deque[Any] = deque()
        """What a replay has read beyond where the epoch goes on."""
        self._opening: int | None = None
        self._is_replay = False
        self.may_draw = True
        """From the global generators, after the first read."""
        self.taken = self.digest = 0
        self.is_drained = False

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        if self.again:
            return self.again.popleft()
        if not self._ready:
            self.read_ahead()
        if not self._ready:
            raise StopIteration
        self.digest = sampled_digest(self._ready[0], self.digest)
        if self.taken == 0:
            self._opening = self.digest
        self.taken += 1
        return self._ready.popleft()

    def ends_before(self, item: int) -> bool:
        return self.is_drained and self._count() <= item

    def read_ahead(self) -> None:
        """Has the next item ready, if there is one."""
        if self._ready or self.is_drained:
            return
        # Lightning runs hooks between opening an epoch and reading it, which may draw or seed.
        if self.taken == 0 and self._is_replay:
            _random.set_states(_random.global_generators(), self._at_first_read)
        elif self.taken == 0:
            self._at_first_read = _random.packed_states_of(_random.global_generators())
        if self.seeded_from is not None and self.taken >= self.seeded_from:
            generators = _random.global_generators() if self.taken else {}
            with _random.borrowed(generators):
                _random.reseed(generators, _C.derive_seed(self._seed, self.taken))
                self._take(self._chunk)
        elif self._is_replay or self.taken == 0 or not self.may_draw:
            self._draws.recall(self.taken)
            self._take()
        else:
            self._draws.noting(self.taken, self._take)

    def _take(self, count: int = 1) -> None:
        self._ready.extend(islice(self._items, count))
        self.is_drained = len(self._ready) < count

    def _count(self) -> int:
        return self.taken + len(self._ready)

    def replay(self, first: int, saved: Mapping[str, Any], *, gives_up: bool = False) -> bool:
        """Reads as far as the saved epoch had, and goes on from `first`. Tells if it read the same.

        One that `gives_up` stops at once if the very first item differs.
        """
        count, is_same = saved.get("taken", 0), True
        self._is_replay, self._opening = True, saved.get("opening")
        ahead: deque[Any] = deque()
        for item in islice(self, max(first, count, self.taken) - self.taken):
            if gives_up and self._opening != saved["opening"]:
                return False
            if self.taken == count:
                is_same = self.digest == saved["digest"]
            if self.taken > first:
                ahead.append(item)
        if saved.get("has_read_ahead") and self.taken == count:
            self.read_ahead()
        self._is_replay, self.again = False, ahead
        return is_same and self.taken >= count

    def state_dict(self) -> dict[str, Any]:
        return {
            "seeded_from": self.seeded_from,
            "draws": self._draws.state_dict(),
            "at_first_read": self._at_first_read,
            "taken": self.taken,
            "has_read_ahead": bool(self._ready) or self.is_drained,
            "opening": self._opening,
            "digest": self.digest,
        }
