"""A loader that Accelerate has prepared, which reads a plain one a batch ahead."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stoker._data.epochs import Epochs
from stoker._data.reader import Reader, StandIn
from stoker._data.replay import Saved
from stoker._data.source import PythonSource


def _is_a(loader: object, kind: str) -> bool:
    """Their `__class__` is the plain loader's."""
    return issubclass(type(loader), getattr(sys.modules.get("accelerate.data_loader"), kind, ()))


def is_prepared(loader: object) -> bool:
    return _is_a(loader, "DataLoaderShard") or _is_a(loader, "DataLoaderDispatcher")


class PreparedReader:
    """As a `Reader`. A copy of the loader does Accelerate's part, over a `Reader`'s batches."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._copy = object.__new__(type(loader))
        # A dispatcher reads on the first rank for all of them.
        self._dispatches = _is_a(loader, "DataLoaderDispatcher")
        joins = self._dispatches and not loader.split_batches and not loader.submesh_tp
        self._reads_per_batch: int = loader.state.num_processes if joins else 1
        self._plain = Reader(loader.base_dataloader, ahead=self._reads_per_batch)
        self._padding: list[Any] = []
        self._epoch = self.position = 0
        self.is_over = False

    def signature(self) -> str:
        return self._plain.signature()

    def begin(self) -> Iterator[Any]:
        self._epoch, self.position, self.is_over = self.loader.iteration, 0, False
        self._padding = []
        return self._through_accelerate(self._plain.begin)

    def go_on(self) -> Iterator[Any]:
        if self.is_over:
            return iter(())
        used = (self.loader.skip_batches + self.position) * self._reads_per_batch
        rest = partial(self._plain.go_on, max(self._plain.position - used, 0))
        return self._through_accelerate(rest, rng_types=None, skip_batches=0)

    def _through_accelerate(
        self, iterate: Callable[[], Iterator[Any]], **changes: Any
    ) -> Iterator[Any]:
        loader, copy = self.loader, self._copy
        vars(copy).update(vars(loader), base_dataloader=StandIn(self._plain.loader, iterate))
        vars(copy).update(changes)
        if self._dispatches and not loader._drop_last and loader.state.num_processes > 1:
            copy.slice_fn = self._slice_padding
        for batch in copy:
            self.position += 1
            self.is_over = loader.end_of_dataloader = copy.end_of_dataloader
            yield batch
        loader.iteration = copy.iteration

    def _slice_padding(self, *args: Any, **kwargs: Any) -> Any:
        """A dispatcher first slices off the rows with which it will fill its epoch's last batch."""
        self._copy.slice_fn = self.loader.slice_fn
        self._padding = self._padding or [self.loader.slice_fn(*args, **kwargs)]
        return self._padding[0]

    def release_workers(self) -> None:
        self._plain.release_workers()

    def state_dict(self) -> Saved:
        return {
            "epoch": self._epoch,
            "position": self.position,
            "is_over": self.is_over,
            "padding": self._padding,
            "plain": self._plain.state_dict(),
        }

    def restore(self, state: Saved, *, goes_on: bool) -> None:
        self._epoch, self.position = state["epoch"], state["position"]
        self.is_over, self._padding = state["is_over"], state["padding"]
        if self._padding:
            send_to_device = sys.modules["accelerate.utils"].send_to_device
            self._padding = send_to_device(self._padding, self.loader.state.device)
        self.loader.set_epoch(self._epoch)
        self._plain.restore(state["plain"], goes_on=goes_on and not self.is_over)


def reader_for(loader: Any) -> Reader | PreparedReader:
    return PreparedReader(loader) if is_prepared(loader) else Reader(loader)


class _EpochOf:
    """Accelerate calls a loader's epoch its iteration."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    @property
    def epoch(self) -> Any:
        return self._loader.iteration


class PreparedSource(PythonSource):
    """For Stoker's own loops. Accelerate has chosen its workers, and its share of the data."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self._loader, self._reader = loader, PreparedReader(loader)
        self._job = sys.modules["accelerate.state"].PartialState()
        self._epochs = Epochs([_EpochOf(loader)])
        self._batches: Iterator[Any] = iter(())
        self._loaded: Saved | None = None

    def open(self, epoch: int, first: int) -> None:
        if epoch < 0:  # Workers of its own, since no checkpoint has what they would carry on.
            self._batches = PreparedReader(self._loader).begin()
            return
        if saved := self.state_dict() if first else self._loaded:
            told = self._loader.iteration
            self._reader.restore(saved["reader"], goes_on=first > 0)
            if first == 0:  # The script may have told it the coming epoch.
                self._loader.iteration = told
            self._epochs.load_state_dict(saved["epochs"], is_new_epoch=first == 0)
        if first == 0:
            self._epochs.tell(epoch)
        self._batches = self._reader.go_on() if first else self._reader.begin()
        self._loaded = None

    def next(self) -> Any:
        try:
            return next(self._batches)
        finally:
            self._epochs.note_own_changes()

    def is_on_last(self) -> bool:
        return bool(self._loader.end_of_dataloader)

    def is_exhausted(self) -> bool:
        """Lets Accelerate end its epoch."""
        return not self.advance()[0]

    def size(self) -> int | None:
        try:
            return len(self._loader)
        except (TypeError, NotImplementedError):
            return None

    def signature(self) -> str:
        size = self.size()
        return f"{self._reader.signature()}, prepared" + (f" as {size} batches" if size else "")

    def is_one_ranks(self) -> bool:
        return bool(self._job.num_processes > 1)

    def fingerprint(self) -> str:
        return f"{self.signature()} {self._job.process_index}"

    def method(self) -> str:
        return "read as Accelerate prepared it, with its own workers"

    def release_workers(self) -> None:
        self._reader.release_workers()

    def state_dict(self) -> Saved:
        return self._loaded or {
            "reader": self._reader.state_dict(),
            "epochs": self._epochs.state_dict(),
        }

    def load_state_dict(self, state: Saved) -> None:
        self._loaded = state
