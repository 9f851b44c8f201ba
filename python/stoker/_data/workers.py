"""A loader's worker processes, and what runs in them or in their place."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from stoker import _C, _random
from stoker._data import pinning
from stoker._data.digest import digest_of
from stoker._data.epochs import listens
from stoker._data.inspection import generators_in
from stoker._data.reading import draw_seed
from stoker._data.source import Settings

States = dict[str, Any]
"""Of one worker's generators. Empty while they are as the worker began."""


@dataclass
class Key:
    """Which batch to make, and from what."""

    epoch: int
    indices: Any
    seed: int | None = None
    """Without one, the generators run on from the batch before, as in a plain loop."""
    states: States | None = None
    """From which they run on instead."""


@dataclass
class Left:
    """How a worker has left its generators."""

    worker: int
    states: States = field(metadata={"pytree_node": False})  # So that they are not pinned.


def unchanged(batch: Any) -> Any:
    return batch


class _Maker:
    """Stands in for a loader's data set."""

    def __init__(self, loader: DataLoader[Any], epoch: int) -> None:
        self.dataset = loader.dataset
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._epoch = epoch
        self._own: dict[str, Any] | None = None
        self._at_birth = b""

    def generators(self) -> dict[str, Any]:
        if self._own is None:  # Not before, since a worker's start may make them.
            self._own = generators_in((self.dataset, self._collate))
        return _random.global_generators() | self._own

    def note_birth(self) -> None:
        self._at_birth = pickle.dumps(_random.packed_states_of(self.generators()))

    def _follow(self, epoch: int) -> None:
        """A worker's copy of the data set is not told by itself."""
        if epoch != self._epoch and epoch >= 0 and listens(self.dataset):
            self.dataset.set_epoch(epoch)  # type: ignore[attr-defined]
            self._epoch, self._own = epoch, None

    def _go_on_from(self, states: States) -> None:
        _random.set_states(self.generators(), states or pickle.loads(self._at_birth))

    def _left(self) -> Left:
        info, states = get_worker_info(), _random.packed_states_of(self.generators())
        assert info is not None
        return Left(info.id, {} if pickle.dumps(states) == self._at_birth else states)


class Fetcher(_Maker, Dataset[Any]):
    """Makes the batches of an indexable data set."""

    _has_fetched = False

    def __getitem__(self, key: Key | None) -> tuple[Any, Left | None]:
        """In a worker. No key only passes the turn to the next one."""
        if key is None:
            return None, None
        self._follow(key.epoch)
        if key.seed is not None:
            return self.fetch(key), None
        if key.states and not self._has_fetched and key.states.keys() - self.generators().keys():
            self._fetch_and_look(key)
        if key.states is not None:
            self._go_on_from(key.states)
        return self._fetch_and_look(key), self._left()

    def _fetch_and_look(self, key: Key) -> Any:
        """The first batch may make a generator, as Transformers' masking collator does."""
        batch = self.fetch(key)
        if not self._has_fetched:
            self._has_fetched, self._own = True, None
        return batch

    def fetch(self, key: Key) -> Any:
        if key.seed is not None:
            _random.reseed(self.generators(), key.seed)
        try:
            return self._collate(self._samples(key.indices))
        except StopIteration as error:
            raise RuntimeError("the data set raised StopIteration for an index") from error

    def _samples(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.dataset[indices]
        many = getattr(self.dataset, "__getitems__", None)
        return many(indices) if many else [self.dataset[index] for index in indices]


class Streamer(_Maker, IterableDataset[Any]):
    """Makes the batches of a stream in a persistent worker, and ends each epoch with a `Left`."""

    def __init__(
        self, loader: DataLoader[Any], epoch: int, told: int, states: dict[int, States]
    ) -> None:
        super().__init__(loader, told)
        self.epoch_and_told = torch.tensor([epoch, told], device="cpu").share_memory_()
        self._first_epoch, self._states = epoch, states
        self._batch_size, self._drop_last = loader.batch_size or 1, loader.drop_last

    def __iter__(self) -> Iterator[Any]:
        info, (epoch, told) = get_worker_info(), self.epoch_and_told.tolist()
        assert info is not None
        self._follow(told)
        if epoch == self._first_epoch and info.id in self._states:
            self._go_on_from(self._states[info.id])
        fetcher: Any = _IterableDatasetFetcher(
            self.dataset, self._is_batched, self._collate, self._drop_last
        )
        while True:
            try:
                batch = fetcher.fetch(range(self._batch_size))
            except StopIteration:
                break
            yield batch
        yield self._left()


def start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    _C.shield_worker()
    info = get_worker_info()
    maker = info.dataset if info and isinstance(info.dataset, _Maker) else None
    if maker is not None:  # Users' code expects their own data set there.
        object.__setattr__(info, "dataset", maker.dataset)
    if own_start:
        own_start(worker)
    if maker is not None:
        maker.note_birth()


def prefetch_factor(loader: DataLoader[Any], settings: Settings) -> int:
    """The config's, if its user has set that, or has asked for workers and set no other."""
    own = loader.prefetch_factor
    is_default = settings.prefetch_factor == _C.AcceleratorConfig().prefetch_factor
    if own and is_default and (settings.keeps_own_workers or own != 2):
        return own
    return settings.prefetch_factor


def pool(
    maker: Fetcher | Streamer,
    loader: DataLoader[Any],
    settings: Settings,
    count: int,
    birth: torch.Tensor | None,
    keys: Any = None,
) -> DataLoader[Any]:
    """Workers that are seeded as the loader's own were by a generator in the state `birth`."""
    generator = torch.Generator()
    return DataLoader(
        maker,
        batch_size=None,
        sampler=keys,
        num_workers=count,
        persistent_workers=True,
        prefetch_factor=prefetch_factor(loader, settings),
        timeout=loader.timeout,
        worker_init_fn=functools.partial(start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        generator=generator if birth is None else generator.set_state(birth),
        **pinning.options(loader, unchanged, pins=settings.pins),
    )


def draw_birth(loader: DataLoader[Any]) -> torch.Tensor:
    """Draws the workers' seed as torch would, and gives the generator's state from before."""
    generator = loader.generator or torch.default_generator
    birth = generator.get_state()
    draw_seed(generator)
    return birth


class PersistentWorkers:
    """A stream's, whose generators run on from one epoch to the next."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._birth: torch.Tensor | None = None
        self._at_start: dict[int, States] = {}
        self._at_end: dict[int, States] = {}
        self._pool: DataLoader[Any] | None = None
        self._pool_began_at: tuple[int, int] | None = None
        self._is_loaded = False

    def iterate(self, epoch: int, told: int, settings: Settings) -> Iterator[Any]:
        """An epoch, from where the last has left the generators. The data set calls it `told`."""
        if self._birth is None:
            self._birth = draw_birth(self._loader)
        self._at_start, self._at_end = self._at_end, dict(self._at_end)
        place = (epoch, digest_of([self._birth, self._at_start]))
        # The same workers begin the same epoch again, which shows if they carry anything else.
        is_elsewhere = self._is_loaded and (place != self._pool_began_at or not self._at_start)
        if self._pool is None or is_elsewhere:
            self._streamer = Streamer(self._loader, epoch, told, self._at_start)
            count = self._loader.num_workers
            self._pool = pool(self._streamer, self._loader, settings, count, self._birth)
            self._pool_began_at = place
        self._is_loaded = False
        self._streamer.epoch_and_told.copy_(torch.tensor([epoch, told], device="cpu"))
        return _batches_among(iter(self._pool), self._at_end)

    def state_dict(self) -> dict[str, Any]:
        return {"birth": self._birth, "at_start": self._at_start, "at_end": dict(self._at_end)}

    def load_state_dict(self, state: Mapping[str, Any], *, is_new_epoch: bool) -> None:
        self._birth, self._is_loaded = state["birth"], True
        self._at_end = state["at_end" if is_new_epoch else "at_start"]


def _batches_among(items: Iterator[Any], at_end: dict[int, States]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, Left):
            at_end[item.worker] = item.states
        else:
            yield item
