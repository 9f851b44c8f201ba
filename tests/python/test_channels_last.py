"""Channels-last activations never change a model's results or break its `.view`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_matches_float64, routed
from torch import nn


def write_through_view(y):
    y.view(len(y), -1)[:, 5] = 7
    return y


USES = {
    "flatten": lambda y: y.view(len(y), -1),
    "after an op that saves its output": lambda y: y.tanh().view(-1),
    "of a slice": lambda y: y[1:].view(-1, 4),
    "channel shuffle": lambda y: (
        y.view(3, 2, 4, 6, 6).transpose(1, 2).contiguous().view(3, 8, 6, 6)
    ),
    "batch with channels": lambda y: y.view(24, 1, 6, 6),
    "view_as": lambda y: y.view_as(torch.empty(3, 288)),
    "then in place": lambda y: y.view(3, -1).mul_(2),
    "written through": write_through_view,
    "original used again": lambda y: y.view(3, -1).sum(1)[:, None, None, None] * y,
}


@pytest.mark.parametrize("name", USES)
def test_a_view_of_a_convolutions_output_works(name):
    inputs = torch.randn(3, 4, 6, 6), torch.randn(8, 4, 3, 3)
    assert_matches_float64(
        lambda x, w: USES[name](F.conv2d(x, w, padding=1)), inputs, "convolution", tolerance=1e-5
    )


def test_a_write_that_a_copied_view_would_lose_is_an_error():
    def forward(model, x):
        y = model(x)
        y[1:].view(-1).zero_()
        return y.sum()

    model, x = nn.Conv2d(4, 8, 3), torch.randn(3, 4, 6, 6)
    with pytest.raises(RuntimeError, match="set channels_last=False"):
        accelerate(model).step(x, forward)
    expected = forward(model, x)
    torch.testing.assert_close(accelerate(model, channels_last=False).step(x, forward), expected)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("channels_last", [True, False])
def test_the_option_sets_the_layout_of_activations(kernels, channels_last):
    with routed(kernels=kernels, channels_last=channels_last):
        y = nn.Conv2d(16, 16, 3, padding=1)(torch.randn(4, 16, 8, 8))
    assert y.is_contiguous() != channels_last


def test_the_weights_keep_their_layout():
    model = nn.Conv2d(4, 8, 3)
    plain, x = copy.deepcopy(model), torch.randn(3, 4, 6, 6)
    accelerate(model).step(x, lambda m, x: m(x).square().mean())
    plain(x).square().mean().backward()
    torch.testing.assert_close(model.weight.view(-1), (plain.weight - plain.weight.grad).view(-1))
    assert model(x).is_contiguous()
