"""Makes a resumable source of batches of whatever a user hands in as a loader."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from stoker._data.indexed import Indexed
from stoker._data.inspection import is_plain_loader, is_stateful
from stoker._data.prepared import PreparedSource, is_prepared
from stoker._data.source import Listed, Source
from stoker._data.streamed import Streamed
from stoker._data.tensors import Gathered
from stoker._data.workers import unchanged

__all__ = ["Source", "is_stateful", "source_for"]


def source_for(loader: Any, turbo: bool) -> Source:
    if is_prepared(loader):
        return PreparedSource(loader)
    if isinstance(loader, Iterable):
        if type(loader) in (list, tuple, range, Tensor):
            return Listed(loader)
        if turbo and is_plain_loader(loader) and not isinstance(loader.dataset, IterableDataset):
            return Gathered.of(loader) or Indexed(loader)
        return Streamed(loader)
    if hasattr(loader, "__len__") and hasattr(loader, "__getitem__"):
        return Indexed(DataLoader(loader, batch_size=None, collate_fn=unchanged), is_users=False)
    raise TypeError(
        f"a loader must be iterable, but got a {type(loader).__name__}; "
        "pass anything else, such as a config, by its keyword"
    )
