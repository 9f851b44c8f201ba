"""Batches that can only be read in order. They resume by their own state, or by replay."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker import _random
from stoker._data import inspection, workers
from stoker._data.replay import Replayed


class Streamed(Replayed):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._dataset = getattr(loader, "dataset", None)
        # A data set's state says nothing of its copies in workers.
        is_read_here = (
            isinstance(self._dataset, IterableDataset) and getattr(loader, "num_workers", None) == 0
        )
        holders = [loader, self._dataset] if is_read_here else [loader]
        self._holder: Any = next(filter(inspection.is_stateful, holders), None)
        self._loaded: list[Any] = []
        self._may_be_spent = False

    def _is_tuned(self) -> bool:
        return self.settings.turbo and inspection.is_plain_loader(self._loader)

    def _iterate(self) -> Iterator[Any]:
        """torch's iterators read their loader's options as they are made."""
        loader: Iterable[Any] = self._loader
        if not isinstance(loader, DataLoader):
            return iter(loader)
        options: dict[str, Any] = {"pin_memory": self.settings.pins} if self._is_tuned() else {}
        if loader.num_workers:
            options["worker_init_fn"] = partial(workers.start_worker, loader.worker_init_fn)
        if loader.num_workers and self._is_tuned():
            ahead = workers.prefetch_factor(loader, self.settings)
            # A worker that outlived a pass would carry state that no checkpoint has.
            options.update(persistent_workers=False, in_order=True, prefetch_factor=ahead)
        own = {name: getattr(loader, name) for name in options}
        vars(loader).update(options)
        try:
            return iter(loader)
        finally:
            vars(loader).update(own)

    def open(self, epoch: int, first: int) -> None:
        loaded, self._loaded = self._loaded, []
        if loaded and first == 0:
            self._holder.load_state_dict(loaded[0])
        elif self._holder is not None and first > 0 and not loaded:
            loaded = [copy.deepcopy(self._holder.state_dict())]
        inspection.tell_epoch(
            [self._loader, self._dataset, *inspection.samplers_of(self._loader)], epoch
        )
        if loaded and first > 0:
            self._holder.load_state_dict(loaded[0])
        self._epoch, self._may_be_spent = epoch, bool(loaded) and first == 0
        self._reading = self._read(self._iterate, epoch, first, 1, is_in_place=bool(loaded))

    def next(self) -> Any:
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        try:
            return next(self._reading)
        except StopIteration:
            if not may_be_spent:
                raise
        # A state from the end of a pass has made this one empty. The next is the one that was due.
        _random.set_states(_random.global_generators() | self._own_generators(), self._at_start)
        self.open(self._epoch, 0)
        return next(self._reading)

    def size(self) -> int | None:
        # A DataLoader that has been asked warns if its data set then yields more.
        loader = copy.copy(self._loader) if isinstance(self._loader, DataLoader) else self._loader
        try:
            return len(loader)
        except (TypeError, NotImplementedError):
            return None

    def signature(self) -> str:
        size, count = (getattr(self._loader, name, None) for name in ("batch_size", "num_workers"))
        return (
            "a stream"
            + (f" in batches of {size}" if size else "")
            + (f" from {count} workers" if count else "")
        )

    def method(self) -> str:
        how = "its own workers, new for each pass" if self._is_tuned() else "used as given"
        return f"{how}, and resumed by {'replay' if self._holder is None else 'its state_dict'}"

    def state_dict(self) -> dict[str, Any]:
        own = [] if self._holder is None else [self._holder.state_dict()]
        return {"generators_at_start": self._at_start, "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_start = state["generators_at_start"]
        self._loaded = [] if self._holder is None else state["own"]
