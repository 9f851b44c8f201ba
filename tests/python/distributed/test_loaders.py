"""How ranks find each other under srun, and tell whether they have the same loader."""

import os
import random

import pytest
import torch
from jobs import accelerate, on_ranks
from support import Weights
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import stoker


def loader_of(batches, **options):
    model = Weights([0.0])
    return accelerate(
        model, torch.optim.SGD(model.parameters()), batches, None, **options
    ).dataloader


class Rows:
    def __init__(self, rows):
        self.get = lambda index: rows[index]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.get(index) + torch.rand(()) / 2


class Stream(IterableDataset):
    def __init__(self, rows):
        self.read = lambda: iter(random.sample(rows, len(rows)))

    def __iter__(self):
        return self.read()


def test_a_loader_is_shared_out_only_if_every_rank_reads_the_same_from_it():
    def work(rank):
        own = range(rank, 24, 2)
        loaders = {
            "own samples": DataLoader(Rows(own), 2, shuffle=True),
            "own sampler": DataLoader(range(24), 2, sampler=own),
            "own stream": DataLoader(Stream(own), 2),
            "own list": [torch.tensor([-1]), *torch.tensor(own).split(2)],
            "same samples": DataLoader(Rows(range(12)), 2, shuffle=True),
            "same stream": DataLoader(Stream(range(12)), 2),
        }
        random.seed(rank)
        return {
            name: [int(row) for batch in loader_of(loader) for row in batch if row >= 0]
            for name, loader in loaders.items()
        }

    first, second = on_ranks(2, work)
    for name in first:
        assert sorted(first[name] + second[name]) == [*range(24 if "own" in name else 12)], name


def test_what_cannot_be_told_or_would_lose_samples_is_refused():
    def work(rank):
        with pytest.raises(ValueError, match=r"cannot tell.*shard_data=True.*shard_data=False"):
            list(loader_of(iter(range(99))))
        own = DataLoader(range(12), 2, sampler=DistributedSampler(range(12), 2, rank))
        with pytest.raises(ValueError, match="the ranks have different loaders"):
            list(loader_of(own, shard_data=True))
        return len(loader_of(own)), list(loader_of(iter(range(4)), shard_data=True))

    assert on_ranks(2, work) == [(3, [0, 2]), (3, [1, 3])]


def test_the_tasks_of_srun_train_together():
    def work(rank):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"):
            del os.environ[name]
        os.environ.update(
            SLURM_STEP_NUM_TASKS="2",
            SLURM_PROCID=str(rank),
            SLURM_LOCALID="0",
            SLURM_NODEID=str(rank),
            SLURM_STEP_TASKS_PER_NODE="1(x2)",
            SLURM_STEP_NODELIST="127.0.[0-1].[1,3],127.0.0.9",
        )
        model = Weights([0.0])
        accelerator = accelerate(model, torch.optim.SGD(model.parameters(), 1.0), None, None)
        accelerator.step(rank, lambda model, _: model.values[0].sum() * rank)
        return accelerator.rank, accelerator.world_size, model.values[0].item()

    assert on_ranks(2, work) == [(0, 2, -0.5), (1, 2, -0.5)]


STEP = {"SLURM_STEP_NUM_TASKS": "8"}


@pytest.mark.parametrize(
    "variables",
    [{}, STEP | {"SLURM_PTY_PORT": "1"}, STEP | {"RANK": "0", "WORLD_SIZE": "1"}],
    ids=["sbatch", "a shell", "torchrun"],
)
def test_an_allocation_alone_makes_no_job(variables, monkeypatch):
    for name, value in ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"} | variables).items():
        monkeypatch.setenv(name, value)
    model = torch.nn.Linear(1, 1)
    config = stoker.AcceleratorConfig(distributed_timeout=1)
    assert (
        stoker.Accelerator(model, torch.optim.SGD(model.parameters()), config=config).world_size
        == 1
    )
