"""Loaders that Accelerate has prepared, beside a plain loop whose training draws too."""

import os
import random

import accelerate as hugging_face
import pytest
import torch
from jobs import on_ranks
from runs import Augmented, crash_at, make_trainer, seed_everything
from support import accelerate, assert_identical
from torch.utils.data import DataLoader, IterableDataset

PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(2) + random.random() for _ in range(22))


def prepared(dataset, config=None, **options):
    config = hugging_face.DataLoaderConfiguration(**config or {})
    accelerator = hugging_face.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(DataLoader(dataset, 4, **options))


LOADERS = {
    "shuffled": lambda: prepared(Augmented(22), shuffle=True),
    "seedable": lambda: prepared(
        Augmented(22), {"use_seedable_sampler": True, "data_seed": 5}, shuffle=True
    ),
    "persistent": lambda: prepared(Augmented(22), shuffle=True, **PERSISTENT),
    "dispatched": lambda: prepared(Stream()),
    "dispatched, persistent": lambda: prepared(Stream(), **PERSISTENT),
}


def train():
    return torch.rand(()).item() + random.random()


def wrap(loader):
    return accelerate(torch.nn.Linear(1, 1), loader=loader)


def passes(loader, count):
    return [(batch, train()) for _ in range(count) for batch in loader]


@pytest.mark.parametrize("kind", LOADERS)
def test_it_is_read_as_a_plain_loop_reads_it_however_it_is_stopped(kind, tmp_path):
    seed_everything()
    expected = passes(LOADERS[kind](), 3)
    used, seen, stops = wrap(LOADERS[kind]()), [], (1, 5, 6, 9)
    seed_everything()
    for _ in range(3):
        for batch in used.dataloader:
            seen.append((batch, train()))
            if len(seen) in stops:
                used.save(tmp_path / str(len(seen)))
    assert_identical(seen, expected)
    for done in stops:
        for accelerator in (wrap(LOADERS[kind]()), used):
            seed_everything(99)
            accelerator.load(tmp_path / str(done))
            rest = passes(accelerator.dataloader, 3 - accelerator.dataloader.epoch)
            assert_identical(rest, expected[done:])


def test_the_trainer_resumes_with_them(tmp_path):
    def make(name):
        train_loader = prepared(Augmented(), shuffle=True)
        loaders = {"train_loader": train_loader, "val_loader": prepared(Augmented(9), **PERSISTENT)}
        return make_trainer(**loaders, epochs=3, run_dir=tmp_path / name, save_every=1)

    (whole := make("whole")).fit()
    crash_at(make("broken"), 13)
    (resumed := make("broken")).fit()
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.history["val_loss"] == whole.history["val_loss"]


@pytest.mark.slow
def test_ranks_do_not_share_it_out_again(tmp_path):
    def work(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        seen = {}
        for name, dispatches in {"sharded": False, "dispatched": True}.items():

            def make(dispatches=dispatches):
                config = {"dispatch_batches": dispatches, "use_seedable_sampler": True}
                return wrap(prepared(range(29), config | {"data_seed": 1}, shuffle=True))

            used, seen[name] = make(), []
            assert len(used.dataloader) == 4
            for batch in used.dataloader:
                seen[name] += batch.tolist()
                if len(seen[name]) == 8:
                    used.save(tmp_path / name)
            (resumed := make()).load(tmp_path / name)
            assert torch.cat(list(resumed.dataloader)).tolist() == seen[name][8:]
        return seen

    first, second = on_ranks(2, work)
    for name in first:
        assert {*first[name], *second[name]} == {*range(29)}
        assert len(first[name]) == len(second[name]) <= 16
