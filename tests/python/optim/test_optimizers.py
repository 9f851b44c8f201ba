"""The fused update beside torch's own optimizers, given equal gradients."""

import copy
import pickle
from functools import partial

import pytest
import torch
from support import Weights, accelerate, assert_identical, dot, snapshot
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import stoker

ADOPTED = {
    "adamw": partial(AdamW, lr=0.01),
    "adamw without decay": partial(AdamW, lr=0.01, weight_decay=0, betas=(0.3, 0.9), eps=1e-3),
    "adamw amsgrad maximize": partial(AdamW, lr=0.01, amsgrad=True, maximize=True),
    "adamw tensor rate": partial(AdamW, lr=torch.tensor(0.01)),
    "adam": partial(Adam, lr=0.01, weight_decay=0.1, eps=1e-4),
    "adam decoupled": partial(Adam, lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "sgd": partial(SGD, lr=0.1, weight_decay=0.1),
    "sgd dampened": partial(SGD, lr=0.1, momentum=0.9, dampening=0.3, maximize=True),
    "sgd nesterov": partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
}


def awkward_weights():
    return Weights(
        torch.randn(()),
        torch.randn(0),
        torch.randn(17),
        torch.randn(150_001),
        torch.randn(33, 9).t(),
        torch.randn(4, 5, 3, 3).to(memory_format=torch.channels_last),
        torch.randn(6, 1, 1, 7),
        torch.randn(6, 7, 1, 1).to(memory_format=torch.channels_last),
    )


def race(make_optimizer, steps=5, model=None, between=lambda optimizer, step: None):
    """Steps a model under Stoker and its copy by torch, with clipping and EMA, and compares all."""
    model = model or awkward_weights()
    plain = copy.deepcopy(model)
    ours, theirs = make_optimizer(model.parameters()), make_optimizer(plain.parameters())
    ema, averages = stoker.EMA(model, 0.75, warmup=False), snapshot(plain)
    accelerator = accelerate(model, ours, ema=ema, max_grad_norm=100)
    for step in range(steps):
        accelerator.backward(model.values[0].sum())
        for index, (a, b) in enumerate(zip(model.values, plain.values, strict=True)):
            sits_out = index == 2 and step in (0, 2)
            a.grad = None if sits_out else torch.randn(a.shape, dtype=a.dtype)
            b.grad = None if sits_out else a.grad.clone()
        accelerator.update()
        # In float64: torch's own fp32 norm of a long tensor is the less exact side.
        wide = [weight.grad.double() for weight in plain.values if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(wide)
        torch.nn.utils.clip_grads_with_norm_(plain.parameters(), 100, norm)
        theirs.step()
        torch._foreach_lerp_(averages, snapshot(plain), 0.25)
        assert accelerator.grad_norm == pytest.approx(norm.item(), rel=1e-6)
        between(ours, step)
        between(theirs, step)

    close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)
    close(snapshot(model), snapshot(plain))
    close(ours.state_dict()["state"], theirs.state_dict()["state"])
    close(list(ema.state_dict()["averages"].values()), averages)
    return accelerator.report().features["optimizer"]


@pytest.mark.parametrize("name", ADOPTED)
def test_an_adopted_optimizer_leaves_the_weights_and_state_that_torch_does(name, variant):
    assert race(ADOPTED[name]).endswith(", fused")


def test_edits_and_steps_by_the_user_take_effect():
    def meddle(optimizer, step):
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.param_groups[0]["weight_decay"] = 0.1 * step
        if step == 1:
            state = copy.deepcopy(optimizer.state_dict())
            for entry in state["state"].values():
                entry["step"] += 10
                entry["exp_avg"] = 2 * entry["exp_avg"].contiguous()
            optimizer.load_state_dict(state)
        if step == 2:
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()

    assert race(ADOPTED["adamw"], between=meddle).endswith(", fused")


def test_a_group_that_is_added_later_is_trained():
    model = Weights(0.0, 0.0)
    optimizer = SGD([model.values[0]], 1)
    accelerator = accelerate(model, optimizer)
    accelerator.step([1.0, 1.0], dot)
    optimizer.add_param_group({"params": [model.values[1]], "lr": 0.5})
    accelerator.step([1.0, 1.0], dot)
    assert [weight.item() for weight in model.values] == [-2, -0.5]


class Halving(AdamW):
    def step(self):
        self.param_groups[0]["lr"] /= 2
        super().step()


def hooked(parameters):
    optimizer = AdamW(parameters, 0.1)
    optimizer.register_step_post_hook(lambda o, *_: o.param_groups[0].update(lr=0.01))
    return optimizer


@pytest.mark.parametrize(
    ("make_optimizer", "reason"),
    [(torch.optim.Adagrad, "no fused form"), (Halving, "no fused form"), (hooked, "step hooks")],
)
def test_any_other_optimizer_runs_its_own_step(make_optimizer, reason):
    assert reason in race(make_optimizer)


def test_float64_weights_take_the_optimizers_own_step():
    assert "not a plain" in race(AdamW, model=awkward_weights().double())


def test_parameters_that_share_memory_are_not_updated_by_two_threads():
    shared = torch.zeros(200_000)
    accelerator = accelerate(Weights(shared, shared[50_000:]))
    accelerator.step([1.0, 2.0], dot)
    assert_identical(shared, torch.cat([torch.full((50_000,), -1.0), torch.full((150_000,), -3.0)]))
    assert "share memory" in accelerator.report()


def test_a_graph_from_before_an_update_is_refused_as_in_torch():
    model = Weights(1.0)
    stale = model.values[0].square()
    accelerate(model).step([1.0], dot)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_the_update_does_not_depend_on_the_number_of_threads(set_threads):
    def run(threads):
        set_threads(threads)
        torch.manual_seed(0)
        model = awkward_weights()
        accelerator = accelerate(model, AdamW(model.parameters()), max_grad_norm=1)
        accelerator.step([torch.randn(weight.shape) for weight in model.values], dot)
        return snapshot(model), accelerator.grad_norm

    assert_identical(run(1), run(5))


def scheduled(make_scheduler, **options):
    model = Weights(0.0)
    optimizer = SGD(model.parameters(), 1)
    scheduler = make_scheduler(optimizer)
    return model, scheduler, accelerate(model, optimizer, scheduler=scheduler, **options)


halving = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.5**step)


@pytest.mark.parametrize("also_by_hand", [False, True])
def test_a_scheduler_counts_each_update_once(also_by_hand):
    model, scheduler, accelerator = scheduled(halving, grad_accum_steps=2)
    for _ in range(6):
        accelerator.step([1.0], dot)
        if also_by_hand:
            scheduler.step()
    assert (model.values[0], scheduler.last_epoch) == (-1.75, 3)


def test_a_scheduler_that_was_handed_in_still_saves_and_is_free_afterwards():
    make = partial(lr_scheduler.CosineAnnealingLR, T_max=10)
    _, scheduler, accelerator = scheduled(make)
    accelerator.step([1.0], dot)
    assert scheduler.state_dict().keys() == make(SGD([torch.zeros(1)])).state_dict().keys()
    assert type(pickle.loads(pickle.dumps(scheduler))) is lr_scheduler.CosineAnnealingLR
    del accelerator
    scheduler.step()
    assert scheduler.last_epoch == 2


def test_a_scheduler_that_the_user_keeps_works_without_warnings():
    model = Weights(0.0)
    optimizer = SGD(model.parameters(), 1)
    accelerator, scheduler = accelerate(model, optimizer), halving(optimizer)
    for _ in range(2):
        accelerator.step([1.0], dot)
        scheduler.step()
    assert model.values[0] == -1.5
    assert "SGD, fused" in accelerator.report()


def test_a_scheduler_that_counts_epochs_needs_an_interval():
    make = partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)
    with pytest.raises(ValueError, match="set scheduler_interval to 'epoch' or to 'update'"):
        scheduled(make)
    assert "each update" in scheduled(make, scheduler_interval="update")[2].report()
    model, _, accelerator = scheduled(make, scheduler_interval="epoch", loader=[[1.0]] * 3)
    for _ in range(2):
        for batch in accelerator.dataloader:
            accelerator.step(batch, dot)
    assert model.values[0] == -4.5


def test_a_plateau_scheduler_is_left_to_the_user():
    _, scheduler, accelerator = scheduled(lr_scheduler.ReduceLROnPlateau)
    accelerator.step([1.0], dot)
    scheduler.step(0.5)
    assert (scheduler.last_epoch, scheduler.best) == (1, 0.5)
    assert "or else you do" in accelerator.report()


def test_a_scheduler_that_needs_its_position_is_refused():
    class ByEpoch:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch):
            self.optimizer.param_groups[0]["lr"] = 1 / (epoch + 1)

    with pytest.raises(TypeError, match="missing a required argument: 'epoch'"):
        scheduled(ByEpoch)
    _, scheduler, _accelerator = scheduled(partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2))
    with pytest.raises(ValueError, match="takes no position"):
        scheduler.step(0.5)
