"""A large table's gradient costs its live rows, and nothing that a user can see changes."""

import copy

import pytest
import torch
from partition import assert_fills_the_threads
from support import Weights, accelerate, assert_identical, assert_near, dot
from torch import nn

import stoker

ROWS, WIDTH = 6000, 50  # Rows straddle the blocks of the map.

OPTIMIZERS = {
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01),
    "adam": lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1, amsgrad=True),
    "8 bits": lambda weights: stoker.FusedAdamW(weights, 0.01, state_bits=8),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "its own step": lambda weights: torch.optim.Adagrad(weights, 0.1),
}


def loss_of(model, batch):
    return (model(batch[0]) * batch[1]).sum()


def batches(count):
    random = torch.Generator().manual_seed(1)
    return [
        (torch.randint(ROWS, (90,), generator=random), torch.randn(90, WIDTH, generator=random))
        for _ in range(count)
    ]


def trained(optimizer="adamw", between=None, hook=None, count=12, **options):
    """Everything that training leaves. `between` is called within each window."""
    torch.manual_seed(0)
    model = nn.Embedding(ROWS, WIDTH)
    own, ema = OPTIMIZERS[optimizer](model.parameters()), stoker.EMA(model, 0.9)
    if hook:
        model.weight.register_post_accumulate_grad_hook(hook)
    accelerator = accelerate(model, own, ema=ema, max_grad_norm=1, grad_accum_steps=2, **options)
    norms = []
    for number, batch in enumerate(batches(count)):
        accelerator.step(batch, loss_of)
        if number % 2:
            norms.append(accelerator.grad_norm)
        elif between:
            between(model.weight)
    with ema.average_parameters():
        average = model.weight.detach().clone()
    return [model.weight.detach(), average, own.state_dict()["state"], norms]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_update_has_the_dense_ones_bits(optimizer):
    assert_identical(trained(optimizer), trained(optimizer, kernels=False))


def replace(weight):
    weight.grad = weight.grad + 1


WRITES = {
    "in place": lambda weight: weight.grad[7].add_(3),
    "data": lambda weight: weight.grad.data[::5].fill_(1),
    "numpy": lambda weight: weight.grad.numpy().__setitem__(11, 2),
    "replaced": replace,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("when", ["between", "hook"])
def test_a_users_write_counts_in_that_update_and_no_other(write, when):
    def now_and_then():
        turns = iter([False, True, False, False, True, True, True, True, False] * 2)

        def maybe_write(weight):
            if next(turns):
                WRITES[write](weight)

        return {when: maybe_write}

    assert_identical(
        trained(count=18, **now_and_then()), trained(count=18, kernels=False, **now_and_then())
    )


@pytest.mark.parametrize("hold", [torch.Tensor.detach, torch._lazy_clone])
def test_a_gradient_that_is_held_keeps_its_values(hold):
    ours, dense = [], []
    trained(between=lambda weight: ours.append(hold(weight.grad)))
    trained(between=lambda weight: dense.append(hold(weight.grad)), kernels=False)
    assert all(gradient.is_contiguous() for gradient in ours)
    assert_identical(ours, dense)


def test_a_run_resumes_bit_for_bit_from_an_open_window(tmp_path):
    def start():
        model = nn.Embedding(ROWS, WIDTH)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return model, accelerate(model, optimizer, max_grad_norm=1, grad_accum_steps=2)

    (model, accelerator), (resumed_model, resumed) = start(), start()
    for number, batch in enumerate(batches(6)):
        accelerator.step(batch, loss_of)
        if number == 2:
            accelerator.save(tmp_path / "saved")
            resumed.load(tmp_path / "saved")
        elif number > 2:
            resumed.step(batch, loss_of)
    assert_identical(resumed_model.weight, model.weight)


def test_a_nan_skips_its_own_update_only():
    model = nn.Embedding(ROWS, WIDTH)
    plain = copy.deepcopy(model)
    accelerator = accelerate(model)
    spoilt, sound = batches(2)
    spoilt[1][3, 4] = torch.nan
    with pytest.warns(UserWarning, match="skipped an update"):
        accelerator.step(spoilt, loss_of)
    accelerator.step(sound, loss_of)
    loss_of(plain, sound).backward()
    assert (accelerator.skipped, accelerator.updates) == (1, 1)
    assert_identical(model.weight, plain.weight - plain.weight.grad)


@pytest.mark.usefixtures("variant")
def test_moments_that_have_decayed_to_subnormals_follow_torch():
    model = Weights(torch.randn(100))
    plain = copy.deepcopy(model)
    ours, torchs = (torch.optim.AdamW(each.parameters(), 0.01) for each in (model, plain))
    accelerator = accelerate(model, ours)
    gradient = torch.randn(100)
    for number in range(4):
        accelerator.step([gradient], dot)
        plain.values[0].grad = gradient
        torchs.step()
        if number == 0:
            gradient = gradient * (torch.arange(100) % 2)
            for optimizer in (ours, torchs):
                next(iter(optimizer.state.values()))["exp_avg"][::2] = 1e-39
    (got,), (wanted,) = ours.state.values(), torchs.state.values()
    assert_near(model.values[0], plain.values[0], 1e-6)
    assert_near(got["exp_avg"][1::2], wanted["exp_avg"][1::2], 1e-6)
    assert_near(got["exp_avg"][::2], wanted["exp_avg"][::2], 1e-5)


@pytest.mark.parametrize("size", [400_000, 5_000_000])
def test_the_norm_and_the_update_fill_many_threads(size):
    model, gradients = Weights(torch.zeros(size), torch.zeros(77)), [torch.ones(1), torch.ones(1)]
    accelerator = accelerate(model)
    assert_fills_the_threads(
        lambda: accelerator.step(gradients, dot), "SumOfSquares", "FusedUpdate"
    )
