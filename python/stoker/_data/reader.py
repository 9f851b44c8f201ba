"""Reads a loader for another library's loop, which then sees what it would have seen anyway."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch.utils.data import IterableDataset

from stoker import _C
from stoker._data.epochs import listens
from stoker._data.inspection import is_plain_loader, is_stateful, samplers_of
from stoker._data.replay import Saved
from stoker._data.rewinding import RewindingIndexed, RewindingStreamed
from stoker._data.source import AsGiven


class StandIn:
    """Is the loader in all but how it is gone through."""

    def __init__(self, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self.stands_for, self._iterate = loader, iterate
        if is_stateful(loader):  # A check against a Protocol does not ask `__getattr__`.
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def __len__(self) -> int:
        return len(self.stands_for)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stands_for"), name)


class Reader:
    """Keeps a loader's place in its passes. The loop may hold up to `ahead` batches unused."""

    def __init__(self, loader: Any, ahead: int = 1) -> None:
        self.loader = loader
        dataset = getattr(loader, "dataset", None)
        self._is_indexed = is_plain_loader(loader) and not isinstance(dataset, IterableDataset)
        # One batch more is made again, as evidence, and for hooks that are still to see it.
        kind = RewindingIndexed if self._is_indexed else RewindingStreamed
        self._source = kind(loader, ahead + 1)
        pins = getattr(loader, "pin_memory", False) and torch.accelerator.is_available()
        self._source.configure(AsGiven(pins))
        self._listeners: list[Any] = list(filter(listens, [loader, dataset, *samplers_of(loader)]))
        self._epochs_at_start: list[int | None] = []
        self._pass, self._has_cut_a_pass = -1, False
        self.position, self.is_over = 0, False
        self.latest: list[Any] = []
        """The batches just before `position`, between `restore` and the next read."""

    def signature(self) -> str:
        return self._source.signature()

    def begin(self) -> Iterator[Any]:
        """The next pass, as `iter` would give it."""
        self._has_cut_a_pass |= self._is_within_pass()
        self._pass, self.position, self.is_over, self.latest = self._pass + 1, 0, False, []
        self._epochs_at_start = self._epochs()
        self._source.begin(self._pass)
        return self._rest()

    def go_on(self, ahead: int = 0) -> Iterator[Any]:
        """The rest of the restored pass, after the `ahead` batches that the loop had not used."""
        if ahead > len(self.latest):
            _C.warn_of_inexact_resume("a batch that had been read ahead could not be made again")
        return chain(self.latest[-ahead:] if ahead else (), self._rest())

    def _rest(self) -> Iterator[Any]:
        if self.position == 0 and not getattr(self.loader, "num_workers", 0):
            self._epochs_at_start = self._epochs()  # A hook may have run since `begin`.
        while not self.is_over:
            batches, _ = self._source.advance()
            self.is_over, self.latest = not batches, []
            if batches:
                self.position += 1
                yield batches.pop()

    def _is_within_pass(self) -> bool:
        return self.position > 0 and not self.is_over

    def _epochs(self) -> list[int | None]:
        epochs = (getattr(listener, "epoch", None) for listener in self._listeners)
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def _set_epochs(self, epochs: list[int | None]) -> None:
        """A hook may have set them, which does not run again in the middle of an epoch."""
        for listener, now, epoch in zip(self._listeners, self._epochs(), epochs, strict=False):
            if epoch is not None and epoch != now:
                listener.set_epoch(epoch)

    def release_workers(self) -> None:
        self._source.release_workers()

    def state_dict(self) -> Saved:
        return {
            "pass": self._pass,
            "position": self.position,
            "is_over": self.is_over,
            "has_cut_a_pass": self._has_cut_a_pass,
            "epochs_at_start": self._epochs_at_start,
            "epochs": self._epochs(),
            "source": self._source.state_dict(),
            "generators": self._source.generators(),
        }

    def restore(self, state: Saved, *, goes_on: bool) -> None:
        """For `go_on` if it `goes_on`, and else for `begin`. It leaves the global generators."""
        self._pass, self.position, self.is_over = state["pass"], state["position"], state["is_over"]
        self._has_cut_a_pass = state["has_cut_a_pass"]
        self._epochs_at_start = state["epochs_at_start"]
        persists = getattr(self.loader, "persistent_workers", False)
        is_cut = self._has_cut_a_pass or (self._is_within_pass() and not goes_on)
        if persists and is_cut and not self._is_indexed:
            _C.warn_of_inexact_resume(
                "a stream's persistent workers were left in the middle of an epoch, and what they "
                "had drawn is not known; use persistent_workers=False"
            )
        self._source.set_generators(state["generators"])
        # Indexed data is quick to take up, and its workers may have prefetched batches to finish.
        if self._pass >= 0 and (goes_on or self._is_indexed):
            self._set_epochs(self._epochs_at_start)
            self.latest = self._source.take_up(self._pass, self.position, state["source"])
            self._source.set_generators(state["generators"])
        elif self._pass >= 0:
            self._source.load_state_dict(state["source"])
        if not goes_on and not persists:
            self.release_workers()
        self._set_epochs(state["epochs"])
