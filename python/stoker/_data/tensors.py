"""A DataLoader over tensors in memory, whose batches are gathered whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from stoker import _C


@dataclass
class InMemory:
    dataset: TensorDataset
    subsets: list[Any]
    """The indices of each, from the outermost."""

    def rows_of(self, indices: Any) -> Tensor:
        for subset in self.subsets:
            if isinstance(subset, Tensor):
                indices = subset[_as_rows(indices)]
            else:
                indices = [subset[index] for index in _as_rows(indices).tolist()]
        rows = _as_rows(indices)
        return rows.where(rows >= 0, rows + len(self.dataset))

    def gather(self, indices: Any) -> list[Tensor]:
        rows = self.rows_of(indices) if self.subsets else _as_rows(indices)
        return [tensor[rows].contiguous() for tensor in self.dataset.tensors]


def _as_rows(indices: Any) -> Tensor:
    listed = indices if isinstance(indices, Tensor) else list(indices)
    return torch.as_tensor(listed, dtype=torch.int64, device="cpu")


def in_memory(loader: DataLoader[Any]) -> InMemory | None:
    """The loader's tensors, if gathering their rows is all that it does."""
    dataset: Any = loader.dataset
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or loader.collate_fn is not default_collate:
        return None
    if any(type(each) is not Tensor or each.layout != torch.strided for each in dataset.tensors):
        return None
    return InMemory(dataset, subsets)


class Gathered:
    """With torch's own samplers, the engine draws the order too."""

    def __init__(self, loader: DataLoader[Any], batches: BatchSampler) -> None:
        self._loader = loader
        shuffle = type(batches.sampler) is RandomSampler
        self.native = _C.tensor_batches(
            self,
            batches.batch_size,
            shuffle,
            batches.drop_last,
            loader.generator,
            loader.persistent_workers,
        )

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Gathered | None":
        batches, generator = loader.batch_sampler, loader.generator
        if type(batches) is not BatchSampler or (generator and generator.device.type != "cpu"):
            return None
        sampler: Any = batches.sampler
        is_torchs = type(sampler) is SequentialSampler or (
            type(sampler) is RandomSampler
            and not sampler.replacement
            and sampler.generator is generator
            and len(sampler) == len(sampler.data_source)
        )
        is_whole = is_torchs and sampler.data_source is loader.dataset
        return cls(loader, batches) if is_whole and in_memory(loader) else None

    def samples(self) -> tuple[list[Tensor], int | None, Callable[[Tensor], Tensor] | None]:
        """Asked for at each batch, since users replace tensors and grow subsets."""
        found = in_memory(self._loader)
        if found is None:
            raise ValueError("the loader no longer just gathers tensors; make a new loader")
        if not found.subsets:
            return list(found.dataset.tensors), None, None
        return list(found.dataset.tensors), len(found.subsets[0]), found.rows_of

    def size(self) -> int:
        return len(self._loader)

    def is_one_ranks(self) -> bool:
        return False
