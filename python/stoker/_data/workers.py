"""What runs in a loader's worker processes, or in their place."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from stoker import _C, _random
from stoker._data.inspection import generators_in, tell_epoch

Key = tuple[int, int, Any]
"""A batch's epoch, seed and indices."""


def unchanged(batch: Any) -> Any:
    return batch


class Fetcher(Dataset[Any]):
    """Makes a loader's batches, each from a seed of its own, so that no worker has a history."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._own: dict[str, Any] | None = None
        self._epoch: int | None = None

    def generators(self) -> dict[str, Any]:
        if self._own is None:  # Not before, since a worker's start may make them.
            self._own = generators_in((self.dataset, self._collate))
        return _random.global_generators() | self._own

    def __getitem__(self, key: Key) -> Any:
        epoch, seed, indices = key
        if epoch != self._epoch and get_worker_info():
            tell_epoch([self.dataset], epoch)
            self._epoch, self._own = epoch, None
        _random.reseed(self.generators(), seed)
        try:
            return self._collate(self._samples(indices))
        except StopIteration as error:
            raise RuntimeError("the data set raised StopIteration for an index") from error

    def _samples(self, indices: Any) -> Any:
        if not self._is_batched:
            return self.dataset[indices]
        many = getattr(self.dataset, "__getitems__", None)
        return many(indices) if many else [self.dataset[index] for index in indices]


def start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    _C.shield_worker()
    info = get_worker_info()
    if info and isinstance(info.dataset, Fetcher):  # Users' code expects their own data set there.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if own_start:
        own_start(worker)


def prefetch_factor(loader: DataLoader[Any], settings: _C.DataSettings) -> int:
    """The loader's own, if its user has set that and not the config's."""
    is_own = loader.prefetch_factor not in (None, 2)
    is_default = settings.prefetch_factor == _C.AcceleratorConfig().prefetch_factor
    return (loader.prefetch_factor or 1) if is_own and is_default else settings.prefetch_factor
