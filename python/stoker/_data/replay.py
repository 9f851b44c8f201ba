"""A source that takes an epoch up again from how the generators stood at its start."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsInt

import torch

from stoker import _random
from stoker._data.epochs import Epochs
from stoker._data.inspection import Path, generators_at, paths_of_generators, samplers_of
from stoker._data.reading import Reading
from stoker._data.source import PythonSource

_INDEX_LISTS = (list, range, torch.Tensor)
_INDICES_SAMPLED = 64

Saved = Mapping[str, Any]
"""An epoch's state. The first format has fewer entries, and what it lacks has defaults."""


class Replayed(PythonSource):
    def __init__(self, loader: Any, listeners: list[Any]) -> None:
        super().__init__()
        self._loader, self._epochs = loader, Epochs(listeners)
        self._at_start: dict[str, Any] = {}
        self._reading: Reading | None = None
        self._loaded: Saved | None = None
        self._paths: list[Path] | None = None
        self._has_given = False

    @abstractmethod
    def _begin(self, epoch: int, loaded: Saved | None) -> None: ...

    @abstractmethod
    def _take_up(self, epoch: int, first: int, saved: Saved) -> None: ...

    @abstractmethod
    def _own_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _is_seeded(self, epoch: int) -> bool:
        """Whether what is read must not depend on what training draws."""

    def _chunk(self) -> int:
        return 1

    def _own_generators(self) -> dict[str, Any]:
        # Looking is slow, so within an epoch it is done once, when the first batch has made any.
        is_within_epoch = self._has_given and self._loaded is None
        paths = self._paths if is_within_epoch else None
        if paths is None:
            paths = paths_of_generators(self._loader)
            self._paths = paths if is_within_epoch else None
        return generators_at(self._loader, paths)

    def _all_generators(self) -> dict[str, Any]:
        return _random.global_generators() | self._own_generators()

    def open(self, epoch: int, first: int) -> None:
        self._has_given = False
        self._paths = None
        if self._loaded is not None and "epochs" in self._loaded:
            self._epochs.load_state_dict(self._loaded["epochs"], is_new_epoch=first == 0)
            if epoch < 0:  # As for SWA's finalize, which finds them as training left them.
                self._epochs.tell_again()
        if first == 0:
            self._begin(epoch, self._loaded)
        else:
            self._go_back_to(epoch, first)
        self._loaded = None
        self._epochs.note_own_changes()

    def _go_back_to(self, epoch: int, first: int) -> None:
        """In the epoch that was last begun, or whose state was loaded."""
        self._loaded = self.state_dict()  # Kept, in case taking it up is cut short.
        self._at_start = self._loaded["generators_at_start"]
        self._take_up(epoch, first, self._loaded)
        assert self._reading is not None
        if self._is_seeded(epoch) and self._reading.seeded_from is None:
            self._reading.seeded_from = self._reading.taken
        self._loaded = None

    def advance(self) -> tuple[list[Any], bool]:
        batches, is_last = super().advance()
        self._has_given = bool(batches) and not is_last
        self._epochs.note_own_changes()
        return batches, is_last

    def _read(self, open_epoch: Callable[[], Iterator[Any]], epoch: int) -> None:
        self._at_start = _random.packed_states_of(self._all_generators())
        way = {"seeded_from": 0 if self._is_seeded(epoch) else None}
        self._reading = Reading(open_epoch, epoch, self._chunk(), way)

    def _read_again(
        self,
        open_epoch: Callable[[], Iterator[Any]],
        epoch: int,
        first: int,
        saved: Saved,
        *,
        landmark: Saved | None = None,
        gives_up: bool = False,
    ) -> bool:
        """Tells if it read the same. With a `landmark`, the epoch opens there by itself."""
        own, everything = self._own_generators(), self._all_generators()
        present = _random.states_of(own)
        try:
            with _random.borrowed(_random.global_generators()):
                _random.set_states(everything, self._at_start)
                reading = self._reading = Reading(open_epoch, epoch, self._chunk(), saved)
                if landmark:
                    reading.taken, reading.digest = landmark["taken"], landmark["digest"]
                    _random.set_states(everything, landmark["generators"])
                is_same = reading.replay(first, saved, gives_up=gives_up)
            # The first format does not say how far a sampler had been read ahead.
            if "taken" not in saved and not landmark and not reading.is_drained:
                present = {}
            return is_same
        finally:
            _random.set_states(own, present)

    def is_one_ranks(self) -> bool:
        return any(getattr(each, "num_replicas", 1) != 1 for each in samplers_of(self._loader))

    def fingerprint(self) -> str:
        """A DistributedSampler and its kin know their rank, and a subset its samples."""
        ranks = [getattr(sampler, "rank", None) for sampler in samplers_of(self._loader)]
        indices = getattr(getattr(self._loader, "dataset", None), "indices", ())
        is_list = isinstance(indices, _INDEX_LISTS) or hasattr(indices, "__array_interface__")
        spread = indices[:: len(indices) // _INDICES_SAMPLED + 1] if is_list else ()
        subset = [int(index) for index in spread if isinstance(index, SupportsInt)]
        return f"{self.signature()} {[rank for rank in ranks if isinstance(rank, int)]} {subset}"

    def state_dict(self) -> Saved:
        if self._loaded is not None:
            return self._loaded
        return {
            "generators_at_start": self._at_start,
            "epochs": self._epochs.state_dict(),
            **(self._reading.state_dict() if self._reading else {}),
            **self._own_state(),
        }

    def load_state_dict(self, state: Saved) -> None:
        self._loaded = state

    def generators(self) -> dict[str, Any]:
        return _random.packed_states_of(self._own_generators())

    def set_generators(self, states: dict[str, Any]) -> None:
        _random.set_states(self._own_generators(), states)
