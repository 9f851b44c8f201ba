"""Batches that can only be read in order. They resume by their own state, or by replay."""

import copy
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from stoker import _C, _random
from stoker._data import inspection, pinning, workers
from stoker._data.digest import digest_of
from stoker._data.replay import Replayed, Saved

_BATCHES_BETWEEN_LANDMARKS = 8


class Streamed(Replayed):
    """A stream's own state may leave things out, such as a shuffle's buffer.

    So it is taken as a landmark every few batches, and is trusted only if the batches that followed
    come again from there. Otherwise the epoch is read again from its start.
    """

    def __init__(self, loader: Any) -> None:
        self._dataset = getattr(loader, "dataset", None)
        super().__init__(loader, [loader, self._dataset, *inspection.samplers_of(loader)])
        # A data set's state says nothing of its copies in workers.
        is_read_here = (
            isinstance(self._dataset, IterableDataset) and getattr(loader, "num_workers", None) == 0
        )
        holders = [loader, self._dataset] if is_read_here else [loader]
        self._holder: Any = next(filter(inspection.is_stateful, holders), None)
        self._own_at_start: list[Any] = []
        self._landmarks: deque[Saved] = deque(maxlen=2)
        self._between_landmarks = _BATCHES_BETWEEN_LANDMARKS
        self._persistent = workers.PersistentWorkers(loader)
        self._has_persistent = self._had_workers = False
        self._epoch = 0

    def _is_tuned(self) -> bool:
        return self.settings.turbo and inspection.is_plain_loader(self._loader)

    def _is_seeded(self, epoch: int) -> bool:
        return self.settings.is_read_alike

    def _can_persist(self, epoch: int) -> bool:
        """Ranks that read alike, and validation, need epochs that do not depend on earlier ones."""
        return (
            self._is_tuned()
            and self._loader.persistent_workers
            and not isinstance(self._dataset, IterDataPipe)
            and not self._is_seeded(epoch)
            and epoch >= 0
        )

    def _iterate(self, epoch: int) -> Iterator[Any]:
        """torch's iterators read their loader's options as they are made."""
        loader: Iterable[Any] = self._loader
        if self._has_persistent:
            told = self._epochs.told(self._dataset, epoch)
            return self._persistent.iterate(epoch, told, self.settings)
        if not isinstance(loader, DataLoader):
            return iter(loader)
        options: dict[str, Any] = {}
        if self._is_tuned():
            options = pinning.options(loader, loader.collate_fn, pins=self.settings.pins)
        if loader.num_workers:
            options["worker_init_fn"] = partial(workers.start_worker, loader.worker_init_fn)
        if loader.num_workers and self._is_tuned():
            ahead = workers.prefetch_factor(loader, self.settings)
            options.update(in_order=True, prefetch_factor=ahead)
            if not isinstance(self._dataset, IterDataPipe):
                options.update(persistent_workers=False)
        own = {name: getattr(loader, name) for name in options}
        vars(loader).update(options)
        try:
            return iter(loader)
        finally:
            vars(loader).update(own)

    def _open_at_start(self, epoch: int, own: list[Any]) -> Iterator[Any]:
        """From the stream's `own` state, if there is one."""
        self._load_own(own)
        self._epochs.tell(epoch)
        if not own or self._holder is None:
            return self._iterate(epoch)
        generators = self._all_generators()
        before = _random.states_of(generators)
        batches = self._iterate(epoch)
        if first := list(islice(batches, 1)):
            return chain(first, batches)
        # A state from an epoch's end has made this one empty. The next is the one that was due.
        _random.set_states(generators, before)
        return self._open_at_start(epoch, [])

    def _open_within(self, epoch: int, own: list[Any]) -> Iterator[Any]:
        self._epochs.tell(epoch)
        self._load_own(own)
        return self._iterate(epoch)

    def _begin(self, epoch: int, loaded: Saved | None) -> None:
        if loaded is not None:
            if not self.settings.is_probe:
                self._warn_of_batches_gone(epoch, 0)
            self._load_workers(loaded, epoch, is_new_epoch=True)
        self._epoch, self._has_persistent = epoch, self._can_persist(epoch)
        self._had_workers = self._has_torchs_workers()
        self._own_at_start = loaded["own"] if loaded else self._own()
        self._landmarks.clear()
        self._read(partial(self._open_at_start, epoch, loaded["own"] if loaded else []), epoch)

    def _take_up(self, epoch: int, first: int, saved: Saved) -> None:
        if self._warn_of_batches_gone(epoch, first):
            return
        self._epoch, self._own_at_start = epoch, saved.get("own_at_start", [])
        self._has_persistent = saved.get("has_persistent", False) and self._is_tuned()
        self._had_workers = saved.get("had_workers", False)
        self._load_workers(saved, epoch, is_new_epoch=False)
        own = saved["own"] if self._holder is not None else []
        self._landmarks = deque(saved.get("landmarks", []) if own else [], maxlen=2)
        again: deque[Any] = deque()
        if "taken" in saved or not own:
            if not self._reads_the_same(epoch, first, saved):
                _C.warn_of_inexact_resume("read again, the stream gave other batches than before")
            if not own or digest_of(self._own()) == digest_of(own):
                return
            assert self._reading is not None
            again = self._reading.again
        # The state has more than reading gives it, such as what a hook has set.
        place = {"taken": saved.get("taken", first), "digest": saved.get("digest", 0)}
        self._read_from(place | {"own": own, "generators": {}}, epoch, first, saved)
        assert self._reading is not None
        self._reading.again.extendleft(reversed(again) if first < place["taken"] else ())

    def _reads_the_same(self, epoch: int, first: int, saved: Saved) -> bool:
        from_start = partial(self._open_at_start, epoch, self._own_at_start)
        if not self._landmarks:
            return self._read_again(from_start, epoch, first, saved)
        from_landmark = partial(self._read_from, self._landmarks[0], epoch, first, saved)
        return (
            from_landmark()
            or self._read_again(from_start, epoch, first, saved, gives_up=True)
            or from_landmark()
        )

    def _read_from(self, landmark: Saved, epoch: int, first: int, saved: Saved) -> bool:
        open_epoch = partial(self._open_within, epoch, landmark["own"])
        return self._read_again(open_epoch, epoch, first, saved, landmark=landmark)

    def _warn_of_batches_gone(self, epoch: int, first: int) -> bool:
        """Tells if this is an iterator that is past that place, and can only go on."""
        is_iterator = isinstance(self._loader, Iterator) and self._holder is None
        if not is_iterator or self._reading is None or epoch != self._epoch:
            return False
        if (gone := self._reading.taken - first) > 0:
            warnings.warn(
                f"The loader is an iterator, so {gone} of its batches cannot be read again, and "
                "are left out. Pass something that can be gone through many times.",
                stacklevel=2,
            )
        return gone >= 0

    def _has_torchs_workers(self) -> bool:
        return getattr(self._loader, "persistent_workers", False) is True and (
            getattr(self._loader, "_iterator", None) is not None
        )

    def _load_workers(self, saved: Saved, epoch: int, *, is_new_epoch: bool) -> None:
        if "persistent" in saved:
            self._persistent.load_state_dict(saved["persistent"], is_new_epoch=is_new_epoch)
        if not isinstance(self._loader, DataLoader) or self._holder is not None:
            return
        # torch draws a seed only for an epoch that starts its workers.
        were_there = saved.get("has_workers" if is_new_epoch else "had_workers", False)
        if not were_there and self._has_torchs_workers():
            self._loader._iterator = None
        elif were_there and self._loader.persistent_workers and not self._has_torchs_workers():
            with _random.borrowed(self._all_generators()):
                self._iterate(epoch)

    def next(self) -> Any:
        reading = self._reading
        assert reading is not None
        latest = self._landmarks[-1]["taken"] if self._landmarks else 0
        is_due = reading.taken >= latest + self._between_landmarks and not reading.is_drained
        if is_due and self._epoch >= 0 and (own := self._own()):
            place = {"taken": reading.taken, "digest": reading.digest, "own": own}
            generators = _random.packed_states_of(self._all_generators())
            self._landmarks.append(place | {"generators": generators})
        return next(reading)

    def may_hide_state(self, first: int) -> bool:
        return first == 0 and not isinstance(self._loader, Iterator)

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
        how = "with its own workers" if self._is_tuned() else "used as given"
        return f"{how}, and resumed by {'replay' if self._holder is None else 'its state_dict'}"

    def _own(self) -> list[Any]:
        """The stream's own state, if it has one."""
        try:
            return [] if self._holder is None else [copy.deepcopy(self._holder.state_dict())]
        except AttributeError:  # It has none before its first epoch, or only if it was so set up.
            return []

    def _load_own(self, own: list[Any]) -> None:
        if own and self._holder is not None:
            self._holder.load_state_dict(copy.deepcopy(own[0]))

    def _own_state(self) -> dict[str, Any]:
        latest = self._reading.taken - self._between_landmarks if self._reading else 0
        return {
            "own": self._own(),
            "own_at_start": self._own_at_start,
            "landmarks": [each for each in self._landmarks if each["taken"] <= latest][-1:],
            "has_persistent": self._has_persistent,
            "persistent": self._persistent.state_dict(),
            "had_workers": self._had_workers,
            "has_workers": self._has_torchs_workers(),
        }
