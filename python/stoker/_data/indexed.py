"""A DataLoader over an indexable data set. Resuming replays its sampler, and not its samples."""

import copy
import multiprocessing
import warnings
from collections.abc import Iterator, Sized
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from stoker import _C, _random
from stoker._data import inspection, pinning, tensors, workers
from stoker._data.digest import digest_of
from stoker._data.epochs import listens
from stoker._data.reading import draw_seed
from stoker._data.replay import Replayed, Saved
from stoker._data.source import Settings

_INDICES_AT_ONCE = 2**20
_BATCHES_AT_ONCE_IF_ENDLESS = 64

_Start = Literal["here", "new workers", "no seed"]
"""How torch begins an epoch, and so what it draws. Persistent workers take no second seed."""


class _Keys:
    """The workers' sampler, which outlasts each epoch."""

    def __init__(self) -> None:
        self.of_epoch: Iterator[workers.Key | None] = iter(())

    def __iter__(self) -> Iterator[workers.Key | None]:
        """Ends early if `of_epoch` is replaced by nothing."""
        while keys := list(islice(self.of_epoch, 1)):
            yield keys[0]


def _keys_for(
    order: Iterator[tuple[int, Any]], epoch: int, seed: int | None, states: list[workers.States]
) -> Iterator[workers.Key]:
    """Each worker's first key has its `states`."""
    unsent = dict(enumerate(states))
    for batch, indices in order:
        if seed is not None:
            yield workers.Key(epoch, indices, seed=_C.derive_seed(seed, batch + 1))
        else:
            yield workers.Key(epoch, indices, states=unsent.pop(batch % (len(states) or 1), None))


def _is_cuda_in_fork(error: BaseException) -> bool:
    """As torch and the driver word it. Only trying shows whether a data set uses the GPU."""
    messages = (
        "Cannot re-initialize CUDA in forked subprocess",
        "CUDA error: initialization error",
    )
    return any(message in str(error) for message in messages)


class Indexed(Replayed):
    """By default it draws all that a plain loop draws. Else each batch has a seed of its own."""

    def __init__(self, loader: DataLoader[Any], *, is_users: bool = True) -> None:
        super().__init__(loader, [*inspection.samplers_of(loader), loader.dataset])
        self._is_users, self._is_batched = is_users, loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._stateful = list(filter(inspection.is_stateful, inspection.samplers_of(loader)))
        self._samplers_at_start: list[Any] = []
        self._start: _Start = "here"
        self._birth: torch.Tensor | None = None
        self._worker_states: list[workers.States] = []
        self._keys = _Keys()
        self._pool: DataLoader[Any] | None = None
        self._pool_is_for: tuple[Any, ...] = ()
        self._copied: list[Any] = []
        self._batches: Iterator[Any] | None = None
        self._size: int | None = None
        self._epoch = self._next = self._seed = 0
        self._uses_gpu = False

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        asked = self._loader.num_workers
        # Workers read a sampler ahead, which matters if it draws as it goes.
        needs_workers = asked and settings.keeps_own_workers and self._may_draw_as_it_goes()
        self._may_gather = self._is_batched and not needs_workers
        self._workers = 0 if self._in_memory() else settings.workers(asked)
        self._are_workers_added = bool(self._workers and not asked and settings.chooses_workers)
        if self._are_workers_added and (self._uses_gpu or not self._may_add_workers()):
            self._workers = 0

    def _in_memory(self) -> tensors.InMemory | None:
        return tensors.in_memory(self._loader) if self._may_gather else None

    def _may_draw_as_it_goes(self) -> bool:
        """torch's own samplers take what they need from the global generator at their start."""
        return any(
            not type(each).__module__.startswith("torch.utils.data.")
            or getattr(each, "generator", None) is torch.default_generator
            for each in inspection.samplers_of(self._loader)
        )

    def _may_add_workers(self) -> bool:
        method = multiprocessing.get_start_method(allow_none=True)
        return (
            (method or multiprocessing.get_all_start_methods()[0]) == "fork"
            and not multiprocessing.current_process().daemon
            and inspection.can_be_forked((self._loader.dataset, self._loader.collate_fn))
        )

    def _persists(self) -> bool:
        return self._loader.persistent_workers or not self.settings.keeps_own_workers

    def _is_seeded(self, epoch: int) -> bool:
        # No checkpoint has what the workers of a validation would carry to the next.
        leaves_trace = epoch < 0 and self._loader.persistent_workers
        return self.settings.is_read_alike or not self.settings.keeps_own_workers or leaves_trace

    def _chunk(self) -> int:
        if self.size() is None:
            return _BATCHES_AT_ONCE_IF_ENDLESS
        return max(1, _INDICES_AT_ONCE // (self._loader.batch_size or 1))

    def _begin(self, epoch: int, loaded: Saved | None) -> None:
        if loaded is not None:
            self._load_samplers(loaded["samplers"])
            self._load_workers(loaded, are_needed=self._loader.persistent_workers)
        if not self._persists() and not (self.settings.is_probe and loaded):
            self._pool = None
        if self._is_seeded(epoch) or not self._loader.persistent_workers:
            self._birth, self._worker_states = None, []
        if not self._is_users or self._birth is not None:
            self._start = "no seed"
        elif self._loader.num_workers and not self._is_seeded(epoch):
            self._start = "new workers"
        else:
            self._start = "here"
        self._samplers_at_start = self._sampler_states()
        self._read(partial(self._draw_order, epoch), epoch)
        self._go_on(epoch, 0)

    def _take_up(self, epoch: int, first: int, saved: Saved) -> None:
        self._samplers_at_start, self._start = (
            saved["samplers_at_start"],
            saved.get("start", "here"),
        )
        self._load_samplers(self._samplers_at_start)
        self._load_workers(saved, are_needed=True)
        if not self._read_again(partial(self._draw_order, epoch), epoch, first, saved):
            _C.warn_of_inexact_resume("read again, the sampler gave another order than before")
        # Training may have told them things meanwhile, such as which samples are hard.
        if "taken" in saved and digest_of(self._sampler_states()) != digest_of(saved["samplers"]):
            self._load_samplers(saved["samplers"])
        self._go_on(epoch, first)

    def _draw_order(self, epoch: int) -> Iterator[Any]:
        """Draws what torch's own iterator would."""
        self._epochs.tell(epoch)
        order, generator = iter(self._sampler), self._loader.generator
        self._seed = draw_seed((generator or torch.default_generator).clone_state())
        if self._start == "no seed":
            self._seed = _C.derive_seed(self._seed, epoch + 1)
        elif self._start == "here":
            draw_seed(generator)
        else:
            self._birth, order = workers.draw_birth(self._loader), iter(self._sampler)
        return map(copy.copy, order)  # A sampler may yield one list again and again.

    def _go_on(self, epoch: int, first: int) -> None:
        assert self._reading is not None
        self._epoch, self._next, self._size = epoch, first, self.size()
        self._reading.may_draw = self._may_draw_as_it_goes()
        is_seeded = self._reading.seeded_from is not None or self._is_seeded(epoch)
        if len(self._worker_states) != self._workers:
            self._worker_states = [{}] * self._workers
        told = self._epochs.told(self._loader.dataset, epoch) if epoch >= 0 else epoch
        keys = _keys_for(
            islice(enumerate(self._reading, first), self.settings.rank, None, self.settings.ranks),
            told,
            self._seed if is_seeded else None,
            list(self._worker_states),
        )
        if not self._workers:
            self._batches = map(
                partial(self._fetch_here, workers.Fetcher(self._loader, told)), keys
            )
            return
        # Each batch goes to the worker that an unbroken epoch would give it to.
        passed = 0 if is_seeded else first % self._workers
        self._keys.of_epoch = chain(repeat(None, passed), keys)
        self._batches = islice(self._worker_pool(epoch, told), passed, None)

    def _fetch_here(self, fetcher: workers.Fetcher, key: workers.Key) -> tuple[Any, None]:
        if in_memory := self._in_memory():
            batch = in_memory.gather(key.indices)
        else:
            with _random.borrowed({} if key.seed is None else fetcher.generators()):
                batch = fetcher.fetch(key)
        return pinning.pinned(batch, self._loader) if self.settings.pins else batch, None

    def _worker_pool(self, epoch: int, told: int) -> DataLoader[Any]:
        loader = self._loader
        # Workers have copies, so they start anew once any attribute is replaced.
        members = inspection.members((loader.dataset, loader.collate_fn))
        is_told = listens(loader.dataset)
        held = [value for path, value in members if path and not (is_told and "epoch" in str(path))]
        lifetime = None if self._persists() else epoch
        purpose = (self._workers, lifetime, digest_of(self._birth), *map(id, held))
        if self._pool is None or purpose != self._pool_is_for:
            self._pool_is_for, self._copied = purpose, held  # Held, so that no id is used again.
            fetcher = workers.Fetcher(loader, told)
            self._pool = workers.pool(
                fetcher, loader, self.settings, self._workers, self._birth, self._keys
            )
        return self._pool

    def next(self) -> Any:
        if self._batches is None:
            self.open(self._epoch, self._next)
        assert self._batches is not None
        try:
            batch, left = next(self._batches)
        except StopIteration:
            self._end_epoch()
            raise
        except BaseException as error:
            self._batches = self._pool = None
            if not (self._workers and self._are_workers_added and _is_cuda_in_fork(error)):
                raise
            # Each batch has its own seed, so it is the same when it is made here.
            self._uses_gpu, self._workers = True, 0
            return self.next()
        if left:
            self._worker_states[left.worker] = left.states
        self._next += self.settings.ranks
        return batch

    def _end_epoch(self) -> None:
        if not self._persists() and not self.settings.is_probe:
            self._batches, self._pool = iter(()), None

    def is_on_last(self) -> bool:
        assert self._reading is not None
        following = self._next + self.settings.rank
        if self._reading.is_drained or self._reading.seeded_from is not None:
            return self._reading.ends_before(following)
        return following == self._size

    def is_exhausted(self) -> bool:
        assert self._reading is not None
        # A length may be an estimate, and a sampler may have work to do after its last batch.
        if self._reading.taken == self._next:
            self._reading.read_ahead()
            self._epochs.note_own_changes()
        if is_over := self._reading.ends_before(self._next + self.settings.rank):
            self._end_epoch()
        return is_over

    def may_hide_state(self, first: int) -> bool:
        return not any(isinstance(each, Iterator) for each in inspection.samplers_of(self._loader))

    def batch_size(self) -> int | None:
        size: int | None = self._loader.batch_size
        return size

    def skips_for_ranks(self) -> bool:
        return True

    def release_workers(self) -> None:
        if self._pool is not None:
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

    def workers(self) -> int | None:
        return None if self._in_memory() or not self.settings.turbo else self._workers

    def method(self) -> str:
        if self._in_memory():
            return "gathered whole, with no workers"
        ahead = workers.prefetch_factor(self._loader, self.settings)
        kind = "persistent workers" if self._persists() else "workers, new for each pass"
        made = f"{self._workers} {kind}, each {ahead} ahead" if self._workers else "no workers"
        made += " (the data set uses the GPU, which a forked one cannot)" * self._uses_gpu
        return made + (", pinned" if self.settings.pins else "")

    def _own_state(self) -> dict[str, Any]:
        return {
            "samplers_at_start": self._samplers_at_start,
            "samplers": self._sampler_states(),
            "start": self._start,
            "birth": self._birth,
            "workers": list(self._worker_states),
        }

    def _sampler_states(self) -> list[Any]:
        return [copy.deepcopy(sampler.state_dict()) for sampler in self._stateful]

    def _load_samplers(self, states: list[Any]) -> None:
        for sampler, state in zip(self._stateful, copy.deepcopy(states), strict=False):
            sampler.load_state_dict(state)

    def _load_workers(self, saved: Saved, *, are_needed: bool) -> None:
        self._birth, self._worker_states = saved.get("birth"), list(saved.get("workers", []))
        if are_needed and any(self._worker_states) and len(self._worker_states) != self._workers:
            warnings.warn(
                f"The loader had {len(self._worker_states)} workers, and now has {self._workers}. "
                "It goes on with the same samples, but draws other random numbers for them. With "
                "the config's num_workers, they do not depend on the number.",
                stacklevel=2,
            )
