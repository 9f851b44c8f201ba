"""A DataLoader over an indexable data set. Resuming replays its sampler, and fetches nothing."""

import copy
import functools
import multiprocessing
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from stoker import _C, _random
from stoker._data import inspection, tensors, workers
from stoker._data.replay import Reading, Replayed, draw_seed

_INDICES_AT_ONCE = 2**20
_BATCHES_AT_ONCE_IF_ENDLESS = 64


class _Keys:
    """The workers' sampler, which outlasts each pass."""

    def __init__(self) -> None:
        self.of_pass: Iterator[workers.Key] = iter(())

    def __iter__(self) -> Iterator[workers.Key]:
        return self.of_pass


def _keys_for(order: Reading, epoch: int, seed: int, share: slice) -> Iterator[workers.Key]:
    for indices in islice(order, share.start, None, share.step):
        yield epoch, _C.derive_seed(seed, order.taken), indices


class Indexed(Replayed):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._is_batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._stateful = list(filter(inspection.is_stateful, inspection.samplers_of(loader)))
        self._samplers_at_start: list[Any] = []
        self._keys = _Keys()
        self._pool: DataLoader[Any] | None = None
        self._copied: list[Any] = []
        self._batches: Iterator[Any] | None = None
        self._epoch = self._next = self._seed = 0

    def configure(self, settings: _C.DataSettings) -> None:
        super().configure(settings)
        asked = self._loader.num_workers
        self._workers = 0 if self._gathers() else settings.workers(asked)
        if self._workers and not asked and settings.num_workers < 0 and not self._may_add_workers():
            self._workers = 0

    def _gathers(self) -> bool:
        return self._is_batched and tensors.in_memory(self._loader) is not None

    def _may_add_workers(self) -> bool:
        method = multiprocessing.get_start_method(allow_none=True)
        return (
            (method or multiprocessing.get_all_start_methods()[0]) == "fork"
            and not multiprocessing.current_process().daemon
            and inspection.can_be_forked((self._loader.dataset, self._loader.collate_fn))
        )

    def open(self, epoch: int, first: int) -> None:
        if first == 0:
            self._samplers_at_start = copy.deepcopy([each.state_dict() for each in self._stateful])
        else:
            self._load_samplers(self._samplers_at_start)
        inspection.tell_epoch([*inspection.samplers_of(self._loader), self._loader.dataset], epoch)
        chunk = max(1, _INDICES_AT_ONCE // (self._loader.batch_size or 1))
        is_sized = self.size() is not None
        self._order = self._read(
            self._draw_order, epoch, first, chunk if is_sized else _BATCHES_AT_ONCE_IF_ENDLESS
        )
        self._epoch, self._next = epoch, first
        share = slice(self.settings.rank, None, self.settings.ranks)
        self._keys.of_pass = _keys_for(self._order, epoch, self._seed, share)
        self._batches = iter(self._worker_pool()) if self._workers else self._fetched_here()

    def _draw_order(self) -> Iterator[Any]:
        """Draws what torch's own iterator would, so that the order is a plain loop's."""
        order = iter(self._sampler)
        self._seed = draw_seed(self._loader.generator)
        return map(copy.copy, order)  # A sampler may yield one list again and again.

    def _fetched_here(self) -> Iterator[Any]:
        fetcher, pins = workers.Fetcher(self._loader), self.settings.pins
        in_memory = tensors.in_memory(self._loader) if self._is_batched else None

        def fetch(key: workers.Key) -> Any:
            if in_memory:
                batch = in_memory.gather(key[2])
            else:
                with _random.borrowed(fetcher.generators()):
                    batch = fetcher[key]
            return pin_memory(batch) if pins else batch

        return map(fetch, self._keys.of_pass)

    def _worker_pool(self) -> DataLoader[Any]:
        loader = self._loader
        # Workers have copies, so they start anew once any attribute is replaced.
        is_told = hasattr(loader.dataset, "set_epoch")
        members = inspection.members((loader.dataset, loader.collate_fn))
        held = [value for path, value in members if path and not (is_told and "epoch" in path)]
        if self._pool is None or [*map(id, held)] != [*map(id, self._copied)]:
            self._copied = held
            self._pool = DataLoader(
                workers.Fetcher(loader),
                batch_size=None,
                sampler=self._keys,
                collate_fn=workers.unchanged,
                num_workers=self._workers,
                persistent_workers=True,
                prefetch_factor=workers.prefetch_factor(loader, self.settings),
                pin_memory=self.settings.pins,
                timeout=loader.timeout,
                worker_init_fn=functools.partial(workers.start_worker, loader.worker_init_fn),
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator(),
            )
        return self._pool

    def next(self) -> Any:
        if self._batches is None:
            self.open(self._epoch, self._next)
        assert self._batches is not None
        try:
            batch = next(self._batches)
        except StopIteration:
            raise
        except BaseException:
            self.rest()
            raise
        self._next += self.settings.ranks
        return batch

    def is_exhausted(self) -> bool:
        return self._order.ends_before(self._next + self.settings.rank)

    def batch_size(self) -> int | None:
        size: int | None = self._loader.batch_size
        return size

    def skips_for_ranks(self) -> bool:
        return True

    def rest(self) -> None:
        super().rest()
        self._batches = self._pool = None

    def size(self) -> int | None:
        try:
            return len(self._sampler)
        except (TypeError, NotImplementedError):
            return None

    def signature(self) -> str:
        dataset, size = self._loader.dataset, self._loader.batch_size
        samples = f"{len(dataset)} samples" if isinstance(dataset, Sized) else "samples"
        return f"{samples} fetched in batches" + (f" of {size}" if size else "")

    def method(self) -> str:
        if self._gathers():
            return "gathered whole, with no workers"
        ahead = workers.prefetch_factor(self._loader, self.settings)
        made = (
            f"{self._workers} persistent workers, each {ahead} ahead"
            if self._workers
            else "no workers"
        )
        return made + (", pinned" if self.settings.pins else "")

    def state_dict(self) -> dict[str, Any]:
        return {
            "generators_at_start": self._at_start,
            "samplers_at_start": self._samplers_at_start,
            "samplers": [sampler.state_dict() for sampler in self._stateful],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_start = state["generators_at_start"]
        self._samplers_at_start = state["samplers_at_start"]
        self._load_samplers(state["samplers"])

    def _load_samplers(self, states: list[Any]) -> None:
        for sampler, state in zip(self._stateful, copy.deepcopy(states), strict=False):
            sampler.load_state_dict(state)
