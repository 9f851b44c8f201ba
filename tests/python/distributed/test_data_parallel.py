import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import accelerate, assert_within, on_ranks, sgd
from support import Weights, assert_identical, classify, dot, labelled
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import stoker


def descend(model, batches=None, mesh=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return accelerate(model, optimizer, batches, mesh, **({"max_grad_norm": 0} | options))


def test_ranks_start_from_the_firsts_weights_and_are_weighted_by_count():
    def work(rank):
        model = Weights([10.0 * rank])
        descend(model).step(rank, lambda m, _: (m.values[0].sum() * (4 - 4 * rank), 1 + 2 * rank))
        return model.values[0].item()

    assert on_ranks(2, work) == [-1.0, -1.0]


def test_two_shards_holding_3_and_4_both_report_5():
    def work(_):
        model, gradient = Weights(torch.zeros(2, 1024)), torch.zeros(2, 1024)
        gradient[:, 0] = torch.tensor([3.0, 4.0])
        accelerator = descend(model, mesh="fsdp:2", max_grad_norm=1)
        accelerator.step([gradient], dot)
        return accelerator.grad_norm, model.state_dict()["values.0"][:, 0].tolist()

    assert on_ranks(2, work) == [(5, pytest.approx([-0.6])), (5, pytest.approx([-0.8]))]


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2"])
@pytest.mark.parametrize("has_loader", [False, True])
def test_one_rank_has_five_batches_and_one_has_three(mesh, has_loader):
    def work(rank):
        model = Weights(torch.zeros(2048))
        batches = [[float(1 + 2 * rank)]] * (5 - 2 * rank)
        accelerator = descend(model, batches if has_loader else None, mesh)
        taken = [
            accelerator.step(b, dot) for b in (accelerator.dataloader if has_loader else batches)
        ]
        accelerator.flush()
        return (
            len(taken),
            accelerator.updates,
            accelerator.full_state_dict()["values.0"].unique().item(),
        )

    assert on_ranks(2, work) == [(5, 5, -8.0), (3, 5, -8.0)]


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2"])
def test_nan_on_one_rank_is_skipped_by_both(mesh):
    def work(rank):
        model, bad = Weights(torch.zeros(2048)), torch.ones(2048)
        bad[0] = torch.nan if rank == 1 else 1
        accelerator = descend(model, mesh=mesh)
        with pytest.warns(UserWarning, match="skipped"):
            accelerator.step([bad], dot)
        accelerator.step([1.0], dot)
        return accelerator.skipped, accelerator.updates, model.values[0].unique().item()

    assert on_ranks(2, work) == [(1, 1, -1.0)] * 2


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2"])
def test_weights_that_only_some_ranks_use_or_none(mesh):
    def work(rank):
        model = Weights(*(torch.ones(2048) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.25)
        accelerator = accelerate(model, optimizer, mesh=mesh, max_grad_norm=0)
        accelerator.step(rank, lambda m, _: (m.values[2 * rank] + m.values[1]).sum())
        return [each.unique().item() for each in accelerator.full_state_dict().values()]

    assert on_ranks(2, work) == [[0.25, -0.25, 0.25, 1.0]] * 2


def test_sums_start_during_backward_and_happen_once_a_window():
    def work(_):
        model, seen = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))), []
        accelerator = descend(model, grad_accum_steps=2)

        def sent():
            return sum(accelerator.bytes_sent().values()) / stoker.estimate_model_memory(model)

        model[0].weight.register_hook(lambda _: seen.append(sent()))
        for _ in range(2):
            accelerator.step(torch.ones(1, 1024), lambda model, x: model(x).sum())
        return [*seen, sent()]

    assert on_ranks(2, work)[0] == pytest.approx([0, 0.75, 1], abs=0.01)


@pytest.mark.parametrize("way", ["reentrant", "edited", "discarded"])
def test_a_gradient_that_changes_after_its_sum_began_is_summed_again(way):
    def work(rank):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        accelerator, x = descend(model), torch.ones(1, 1, requires_grad=True)
        if way == "reentrant":
            accelerator.step(
                x,
                lambda m, x: sum(checkpoint(m, x, use_reentrant=True) for _ in range(1 + 2 * rank)),
            )
        else:
            accelerator.backward(model(x))
            if rank == 1 and way == "edited":
                model.weight.grad.data.mul_(3)
            elif rank == 1:
                with pytest.raises(ZeroDivisionError):
                    accelerator.step(x, lambda *_: 1 / 0)
                accelerator.backward(3 * model(x))
            accelerator.update()
        return model.weight.item()

    assert on_ranks(2, work) == [-1.0, -1.0]


def test_buffers_stay_the_same_on_every_rank():
    def work(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(12, 5), nn.BatchNorm1d(5))
        accelerator = accelerate(model, sgd(model))
        for batch in labelled(2 + rank):
            accelerator.step(batch, classify)
        accelerator.flush()
        return model.state_dict()

    first, second = on_ranks(2, work)
    assert_identical(first, second)
    assert first["1.num_batches_tracked"] == 3


def test_a_large_buffer_is_sent_only_when_it_has_changed_and_a_cache_never():
    def work(rank):
        model = Weights([0.0])
        model.register_buffer("book", torch.zeros(2**19))
        accelerator, sent = descend(model), []
        model.register_buffer("cache", torch.zeros(1 + rank), persistent=False)
        for changes in (True, False, True):
            if changes:
                model.book += 1 + rank
            accelerator.step([1.0], dot)
            sent.append(sum(accelerator.bytes_sent().values()))
        return model.book.unique().item(), len(model.cache), sent[1] - sent[0] < 1000

    assert on_ranks(2, work) == [(2, 1, True), (2, 2, True)]


def test_sparse_gradients_stay_sparse():
    def train(batch):
        torch.manual_seed(0)
        model = nn.Embedding(5, 2, sparse=True)
        accelerator = accelerate(model, torch.optim.SparseAdam(model.parameters(), 0.1))
        accelerator.step(torch.tensor(batch), lambda m, ids: (m(ids).square().mean(), len(ids)))
        return model.state_dict()

    assert_within(on_ranks(2, lambda rank: train([rank, 3]))[1], train([0, 3, 1, 3]))


def test_shards_never_mix_windows_of_which_one_rank_discarded_its_own():
    def work(rank):
        model = Weights(torch.zeros(2048))
        accelerator = descend(model, mesh="fsdp:2", grad_accum_steps=2)
        accelerator.step([1.0], dot)
        if rank == 1:
            with pytest.raises(ZeroDivisionError):
                accelerator.step([1.0], lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="left an update out"):
            accelerator.flush()
        accelerator.step([3.0], dot)
        accelerator.flush()
        return model.values[0].unique().item()

    assert on_ranks(2, work) == [-3.0] * 2


def test_gathering_metrics_does_not_close_a_window():
    def work(_):
        accelerator = descend(Weights([0.0]), [[1.0]] * 5, grad_accum_steps=4)
        for batch in accelerator.dataloader:
            accelerator.gather_for_metrics(accelerator.step(batch, dot))
        return accelerator.updates

    assert on_ranks(2, work) == [1, 1]


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(23).unsqueeze(1))


class Indices:
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index])


LOADERS = {
    "gathered": lambda: DataLoader(TensorDataset(torch.arange(23)), 2, shuffle=True),
    "indexed": lambda: DataLoader(Indices(), 2, shuffle=True),
    "workers": lambda: DataLoader(Indices(), 2, shuffle=True, num_workers=1),
    "stream": lambda: DataLoader(Numbers(), 2),
    "list": lambda: list(torch.arange(23).split(2)),
}


def flat(batches):
    return torch.cat(
        [torch.as_tensor(each[0] if type(each) is list else each).flatten() for each in batches]
    ).tolist()


@pytest.mark.parametrize("kind", LOADERS)
def test_the_ranks_take_the_samples_in_turn_with_none_twice(kind, tmp_path):
    def passes(seed, saves=None):
        accelerator = descend(Weights([0.0]), LOADERS[kind](), shard_data=True)
        torch.manual_seed(seed)
        if saves is False:
            accelerator.load(tmp_path)
        seen = []
        for _ in range(accelerator.dataloader.epoch, 2):
            for batch in accelerator.dataloader:
                seen.append(accelerator.gather_for_metrics(batch))
                if saves and len(seen) == 1:
                    accelerator.save(tmp_path)
        return flat(seen), len(seen)

    expected, _ = passes(0)
    results = on_ranks(5, lambda rank: passes(rank, saves=True))
    assert results[0] == (expected, 6)
    assert [count for _, count in results] == [6, 6, 4, 4, 4]
    assert passes(7, saves=False)[0] == expected[10:]
    assert on_ranks(2, lambda _: passes(7, saves=False))[0][0] == expected[10:]


@pytest.mark.parametrize("way", ["sampler", "slices", "option"])
def test_a_loader_that_is_this_ranks_own_is_not_split_again(way):
    def work(rank):
        data = TensorDataset(torch.arange(12)[rank::2] if way == "slices" else torch.arange(12))
        sampler = DistributedSampler(data, 2, rank) if way == "sampler" else None
        options = {"shard_data": False} if way == "option" else {}
        batches = descend(
            Weights([0.0]), DataLoader(data, 2, sampler=sampler), **options
        ).dataloader
        return flat(batches), len(batches)

    (first, count), (second, _) = on_ranks(2, work)
    assert sorted(first + second) == sorted([*range(12)] * (2 if way == "option" else 1))
    assert count == len(first) / 2


class Noise(Indices):
    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])


def test_every_rank_worker_and_epoch_has_its_own_random_numbers_and_a_rerun_the_same():
    def work(_):
        random.seed(0)
        np.random.seed(0)
        accelerator = descend(Weights([0.0]), DataLoader(Noise(), 6, num_workers=2))
        drawn = [
            each for _ in range(2) for batch in accelerator.dataloader for each in flat([batch])
        ]
        return [*drawn, torch.rand(()).item(), random.random(), np.random.rand()]

    first, second = on_ranks(2, work)
    assert len({*first, *second}) == 2 * 23 * 3 + 6
    assert on_ranks(2, work) == [first, second]


def test_ten_samples_of_which_seven_are_right_on_three_ranks():
    def work(_):
        batches = DataLoader(TensorDataset(torch.arange(10) < 7), 2)
        accelerator = descend(Weights([0.0]), batches)
        gathered = [
            accelerator.gather_for_metrics({"right": b[0]})["right"] for b in accelerator.dataloader
        ]
        trainer = stoker.Trainer(
            accelerator.model,
            accelerator.optimizer,
            forward_fn=lambda _, batch: batch[0].double().mean(),
            config=accelerator.config,
        )
        return torch.cat(gathered).tolist(), trainer.validate(batches), accelerator.is_main_process

    results = on_ranks(3, work)
    assert results[0][0] == [True] * 7 + [False] * 3
    assert [each[1:] for each in results] == [({"val_loss": 0.7}, rank == 0) for rank in range(3)]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_schedule_counts_updates_and_not_ranks(ranks):
    def work(_):
        model = Weights([0.0])
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        schedule = stoker.get_scheduler("constant", optimizer, warmup_steps=100)
        config = stoker.AcceleratorConfig(verbose=False)
        accelerator = stoker.Accelerator(model, optimizer, config=config, scheduler=schedule)
        for _ in range(50):
            accelerator.step([1.0], dot)
        return optimizer.param_groups[0]["lr"]

    assert on_ranks(ranks, work) == [pytest.approx(5e-4)] * ranks


def test_the_programs_own_process_group_is_joined_and_stays_usable(tmp_path):
    def work(rank):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=1 - rank, world_size=2)
        models = [Weights([0.0]) for _ in range(2)]
        accelerators = [descend(model) for model in models]
        for accelerator in accelerators:
            accelerator.step([float(rank)], dot)
        dist.all_reduce(total := torch.ones(()))
        return accelerators[0].rank, [model.values[0].item() for model in models], total.item()

    assert on_ranks(2, work) == [(1, [-0.5, -0.5], 2), (0, [-0.5, -0.5], 2)]


def test_data_parallel_under_a_memory_budget():
    def work(rank):
        from budgets import Run, texts, wide

        batches = texts(8, 2, 8)[rank::2]
        runs = [Run(wide(), batches, memory_budget=budget) for budget in (None, "6MiB")]
        return [run.accelerator.full_state_dict() for run in runs], runs[1].plan.offload_weights

    (free, tight), offloads = on_ranks(2, work)[1]
    assert offloads
    assert_within(tight, free, 0)
