"""torch saves copies of what it casts, so a program may change the originals before backward."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, routed
from torch import nn


def residual_norm(add):
    norm, x = nn.RMSNorm(8), torch.randn(5, 8, requires_grad=True)
    hidden = x.bfloat16()
    return add(hidden, norm.bfloat16()(hidden).sin()), x


def residual_lstm(add):
    x = torch.randn(5, 3, 8, requires_grad=True)
    hidden = x * 1
    return add(hidden, nn.LSTM(8, 8)(hidden)[0]), x


def filters_that_change(add):
    layer, x = nn.Conv2d(8, 8, 1), torch.randn(2, 8, 5, 5, requires_grad=True)
    output = layer(x)
    with torch.no_grad():
        add(layer.weight, 3)
    return output, x


@pytest.mark.parametrize("program", [residual_norm, residual_lstm, filters_that_change])
def test_a_change_in_place_after_the_forward_pass(program, tile):
    gradients = []
    for add in (torch.Tensor.add_, torch.Tensor.add):
        torch.manual_seed(0)
        with routed(dtype="bf16"):
            output, x = program(add)
        gradients += torch.autograd.grad(output.sum(), x)
    assert_identical(*gradients)


class GivesNoGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, upstream: None)


@pytest.mark.parametrize(("layer", "shape"), [(F.linear, (4, 4)), (F.conv2d, (4, 4, 1, 1))])
def test_no_gradient_stays_none(layer, shape):
    weight = torch.randn(shape, requires_grad=True)
    with routed(dtype="bf16"):
        GivesNoGradient.apply(layer(torch.randn(shape), weight)).sum().backward()
    assert weight.grad is None


def test_a_sequence_of_one_channel_has_torchs_strides(tile):
    x, weight = torch.randn(2, 200, 1).bfloat16().transpose(1, 2), torch.randn(16, 1, 3).bfloat16()
    expected = F.conv1d(x.float(), weight.float())
    with routed("convolution"):
        assert F.conv1d(x, weight).stride() == expected.stride()
