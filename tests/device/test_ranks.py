"""Two ranks: over NCCL, and by its rules on the stand-in."""

import copy
import os
import sys
import time

import cloudpickle
import pytest
import torch
from devices import IS_STAND_IN, assert_close, only_stand_in
from jobs import errors_of, on_ranks
from support import classify, labelled
from torch import nn

import stoker

# A rank cannot import this file before it has a GPU.
cloudpickle.register_pickle_by_value(sys.modules[__name__])
SHARE_A_GPU = torch.accelerator.device_count() < 2


def on_gpus(work):
    """`work(rank, device)`, for a process that has yet to set its GPU up."""

    def rank_of_job(rank):
        if IS_STAND_IN:
            import stand_in_gpu  # noqa: F401
        elif SHARE_A_GPU:  # NCCL allows that only to ranks that it takes for two machines'.
            os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        kind = torch.accelerator.current_accelerator().type
        return work(rank, torch.device(kind, 0 if SHARE_A_GPU else rank))

    return rank_of_job


class Network(nn.Module):
    """Of odd sizes, with a layer that only some batches use and one that none does."""

    def __init__(self, width=101):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(5))
        self.first, self.rare, self.unused = (
            nn.Linear(12, width),
            nn.Linear(width, width),
            nn.Linear(99, 99),
        )

    def forward(self, x):
        is_rare, x = len(x) % 2 == 1, self.first(x)
        for layer in [*self.layers, *[self.rare] * is_rare]:
            x = layer(x).tanh()
        return x


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)


def accelerate(model, device, extra=(), **options):
    config = stoker.AcceleratorConfig(verbose=False, tf32=False, distributed_timeout=120, **options)
    return stoker.Accelerator(
        model, sgd([*model.parameters(), *extra]), config=config, device=device
    )


def plainly_trained(model, windows, forward=classify, extra=()):
    optimizer = sgd([*model.parameters(), *extra])
    for window in windows:
        rows = sum(len(batch[1]) for batch in window)
        sum(forward(model, batch) * len(batch[1]) / rows for batch in window).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def batches_of(*sizes):
    return [labelled(1, (rows, 12))[0] for rows in sizes]


@pytest.mark.parametrize(
    "options", [{"mesh": "dp:2"}, {"mesh": "fsdp:2"}, {"memory_budget": "offloading"}], ids=str
)
def test_uneven_ranks_equal_one_process(options):
    """The second rank runs out of batches, and only the first uses the rare layer."""
    shares, width = [batches_of(4, 3, 5, 4), batches_of(6, 2)], 101
    windows = [[share[at] for share in shares if at < len(share)] for at in range(4)]
    if offloads := "memory_budget" in options:
        options, width = {"memory_budget": "13MiB"}, 601
    temperature = nn.Parameter(torch.ones(()))

    def forward(model, batch, temperature):
        return nn.functional.cross_entropy(model(batch[0]) * temperature, batch[1])

    def work(rank, device):
        accelerator = accelerate(Network(width), device, [temperature], **options)
        for batch in shares[rank]:
            accelerator.step(batch, lambda *given: forward(*given, temperature))
        accelerator.flush()
        assert not offloads or accelerator.plan.offload_weights
        return accelerator.full_state_dict(), temperature.item()

    own = copy.deepcopy(temperature)
    expected = plainly_trained(Network(width), windows, lambda *given: forward(*given, own), [own])
    for result in on_ranks(2, on_gpus(work)):
        assert_close(result, (expected, own.item()))


@only_stand_in
def test_gradients_are_reduced_during_backward():
    def work(_rank, device):
        model = nn.Sequential(nn.Linear(12, 2600), nn.Linear(2600, 2600))  # Two buckets.
        accelerator, seen = accelerate(model, device), []

        def forward(model, batch):
            hidden, before = model[0](batch[0]), torch.ops.stand_in.all_reduces()
            hidden.register_hook(lambda _: seen.append(torch.ops.stand_in.all_reduces() - before))
            return model[1](hidden).mean()

        for batch in batches_of(2, 2):
            accelerator.step(batch, forward)
        return seen[-1]

    assert on_ranks(2, on_gpus(work)) == [1, 1]


@only_stand_in
@pytest.mark.parametrize(("mesh", "expected"), [("dp:2", 1), ("fsdp:2", 2)])
def test_ranks_wait_only_at_the_end_of_a_window(mesh, expected):
    """For the loss that the Trainer logs, and for the norm of shards."""
    batches = batches_of(*[4] * 48)

    def work(_rank, device):
        model, seen = Network(), []
        config = stoker.AcceleratorConfig(verbose=False, mesh=mesh, grad_accum_steps=4)
        trainer = stoker.Trainer(
            model,
            sgd(model.parameters()),
            batches,
            forward_fn=classify,
            config=config,
            device=device,
        )
        trainer.logging = lambda _: seen.append(torch.ops.stand_in.counters()["waits"])
        return trainer.fit()["train_loss"], seen[19] - seen[11]

    losses, model = [], Network()
    forward = lambda *given: losses.append(classify(*given)) or losses[-1]  # noqa: E731
    plainly_trained(model, [batches[at : at + 8] for at in range(0, 48, 8)], forward)
    for logged, waits in on_ranks(2, on_gpus(work)):
        assert waits == 2 * expected
        assert logged == pytest.approx([torch.stack(losses).mean().item()], rel=1e-5)


def test_a_rank_whose_backward_pass_fails_still_meets_the_others():
    batches = batches_of(4, 4, 4, 6)

    def failing(model, batch):
        loss = classify(model, batch)
        loss.register_hook(lambda _: 1 / 0)
        return loss

    def work(rank, device):
        accelerator = accelerate(Network(), device)
        accelerator.step(batches[rank], classify)
        if rank == 1:
            with pytest.raises(ZeroDivisionError):
                accelerator.step(batches[0], failing)
        accelerator.step(batches[2 + rank], classify)
        accelerator.flush()
        return accelerator.full_state_dict()

    for weights in on_ranks(2, on_gpus(work)):
        assert_close(weights, plainly_trained(Network(), [batches[:2], batches[2:]]))


def test_a_rank_that_raises_leaves_at_once():
    def work(rank, device):
        accelerator = accelerate(Network(), device)
        for batch in batches_of(4, 4):
            accelerator.step(batch, classify)
        if rank == 0:
            time.sleep(600)
        del accelerator  # As Python does on its way out.
        raise ValueError("a bad batch")

    assert errors_of(2, on_gpus(work), awaited=[1]) == ["ValueError: a bad batch"]
