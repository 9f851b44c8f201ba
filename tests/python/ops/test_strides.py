"""Every routed op gives its result torch's strides, on which a later `view` may rely."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import routed, scrambled


def like(x, *shape):
    return torch.randn(shape, dtype=x.dtype)


def affine(x):
    return torch.randn(2, x.size(1))


OPS = {
    "gelu": F.gelu,
    "silu": F.silu,
    "dropout": F.dropout,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, *affine(x), training=True),
    "group_norm": lambda x: F.group_norm(x, 1, *affine(x)),
    "linear": lambda x: F.linear(x, like(x, 5, x.size(3)), like(x, 5)),
    "matmul": lambda x: x @ x.mT,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "attention with dropout": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "3 x 3": lambda x: F.conv2d(x, like(x, 16, x.size(1), 3, 3), padding=1),
    "to one pixel": lambda x: F.conv2d(x, like(x, 128, *x.shape[1:])),
    "pointwise": lambda x: F.conv2d(x, like(x, 32, x.size(1), 1, 1)),
    "depthwise": lambda x: F.conv2d(x, like(x, x.size(1), 1, 3, 3), padding=1, groups=x.size(1)),
}


def in_any_layout(rng):
    shape = [rng.choice(sizes) for sizes in ([2, 6], [1, 32, 32], [1, 8, 8], [1, 9, 9])]
    return rng.choice(
        [
            torch.randn(shape),
            torch.randn(shape).to(memory_format=torch.channels_last),
            scrambled(rng, *shape),
            scrambled(rng, *shape),
            scrambled(rng, 1, *shape[1:]).expand(shape),
        ]
    )


def what_counts(result):
    """The stride of a size of 1 counts only by the format that later ops take from it."""
    strides = [
        stride for stride, size in zip(result.stride(), result.shape, strict=True) if size > 1
    ]
    return strides, F.interpolate(result.detach().float(), (2, 2)).stride()


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("name", OPS)
def test_results(name, channels_last):
    rng = random.Random(0)
    inputs = [in_any_layout(rng) for _ in range(60)]
    with routed(channels_last=channels_last):
        results = [OPS[name](x) for x in inputs]
    for x, ours in zip(inputs, results, strict=True):
        assert what_counts(ours) == what_counts(OPS[name](x)), (x.shape, x.stride())


@pytest.mark.parametrize("name", ["gelu", "silu", "dropout"])
def test_the_gradients_of_pointwise_ops(name):
    rng = random.Random(0)
    for _ in range(40):
        x = in_any_layout(rng).requires_grad_()
        upstream = scrambled(rng, *x.shape)
        with routed(name):
            (ours,) = torch.autograd.grad(OPS[name](x), x, upstream)
        (expected,) = torch.autograd.grad(OPS[name](x), x, upstream)
        assert what_counts(ours)[0] == what_counts(expected)[0], (x.stride(), upstream.stride())
