"""Kernels on more than 2^31 elements. The last slices, past that limit, are compared with torch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Weights, accelerate, assert_near, routed

import stoker

SIZE = 2**31 + 2**22


@pytest.fixture(scope="module")
def memory():
    """A repeating pattern with a random end, which an index that wrapped round would miss."""
    torch.manual_seed(0)
    values = torch.randn(2**22).repeat(SIZE // 2**22)
    values[-(2**21) :].normal_()
    return values


def images(values):
    return values.view(-1, 32, 32, 32).permute(0, 3, 1, 2)


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)) / 8


def attention(x):
    keys = fixed(1, 1, 4, 64).expand(len(x), 1, 4, 64)
    return F.scaled_dot_product_attention(x.view(len(x), 1, -1, 64), keys, keys)


def losses(x):
    return F.cross_entropy(x, torch.ones(len(x)).long(), reduction="none")


CASES = {
    "gelu": ("gelu", F.gelu),
    "softmax": ("_softmax", partial(F.softmax, dim=-1)),
    "layer norm": ("native_layer_norm", lambda x: F.layer_norm(x, x.shape[1:])),
    "group norm": ("native_group_norm", lambda x: F.group_norm(images(x), 4)),
    "cross-entropy": ("cross_entropy_loss", losses),
    "product": ("mm", lambda x: (x.view(-1, 32) @ fixed(32, 32)).view(len(x), -1)),
    "transposed product": ("mm", lambda x: (fixed(4, 2**15) @ x.t()).t()),
    "attention": ("scaled_dot_product_attention", attention),
    "winograd": ("convolution", lambda x: F.conv2d(images(x), fixed(32, 32, 3, 3), padding=1)),
    "depthwise": ("convolution", lambda x: F.conv2d(images(x), fixed(32, 1, 3, 3), groups=32)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op(name, memory):
    op, function = CASES[name]
    rows = memory.view(-1, 2**15)
    with routed(op):
        ours = function(rows)[-4:].clone()
    assert_near(ours, function(rows[-4:]), 2e-5)


def test_dropout(memory):
    torch.manual_seed(0)
    with routed("dropout"):
        ours = F.dropout(memory, 0.5)[-(2**20) :].clone()
    state = torch.get_rng_state()
    torch.manual_seed(0)
    is_kept = torch.empty(SIZE, dtype=torch.bool).bernoulli_(0.5)[-(2**20) :]
    assert torch.equal(ours, memory[-(2**20) :] * 2 * is_kept)
    assert torch.equal(state, torch.get_rng_state())


def test_the_update(memory):
    model, expected = Weights(memory, 0.0), memory[-9:] - 0.5
    accelerator = accelerate(model)
    accelerator.backward(model.values[1] * 0)
    model.values[0].grad = torch.full((SIZE,), 0.5)
    accelerator.update()
    assert accelerator.grad_norm == pytest.approx(0.5 * SIZE**0.5)
    assert torch.equal(memory[-9:], expected)
    stoker.empty_cache()
