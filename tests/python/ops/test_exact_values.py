"""What torch gets exactly, and models test for: zeros, counts and the norm of a constant."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_near, routed

CONVOLUTION = "convolution", "convolution_backward"
METHODS = {
    "winograd": ((20, 20, 3, 3), {"padding": 1}),
    "winograd without padding": ((70, 20, 3, 3), {}),
    "winograd with wide padding": ((13, 20, 3, 3), {"padding": 2}),
    "depthwise": ((20, 1, 3, 3), {"groups": 20, "padding": 1}),
    "patches": ((128, 20, 3, 3), {"stride": 2}),
}


def sparse(*shape, pixels, channels=1.0):
    samples, _, height, width = shape
    is_filled = torch.rand(samples, 1, height, width) < pixels
    return torch.randn(shape) * is_filled * (torch.rand(shape) < channels)


def three_passes(convolve, x, weight, upstream):
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    y = convolve(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, upstream)]


def assert_same_zeros(convolve, operands, *taken):
    """Returns how many zeros each pass has."""
    expected = three_passes(convolve, *(each.double() for each in operands))
    with routed(*taken):
        ours = three_passes(convolve, *operands)
    for got, wanted in zip(ours, expected, strict=True):
        assert_identical(got[wanted == 0].count_nonzero().item(), 0)
        assert_near(got, wanted, 1e-5)
    return [int((wanted == 0).sum()) for wanted in expected]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("channels", [1.0, 0.1])
def test_sparse_images_give_zeros_in_every_pass(method, channels, variant):
    shape, options = METHODS[method]
    convolve = partial(F.conv2d, **options)
    x, weight = sparse(5, 20, 23, 30, pixels=0.05, channels=channels), torch.randn(shape)
    upstream = sparse(*convolve(x, weight).shape, pixels=0.05, channels=channels)
    zeros = assert_same_zeros(convolve, [x, weight, upstream], *CONVOLUTION)
    assert all(zeros if channels < 1 else zeros[:2])


def test_regions_that_share_tiles_but_do_not_touch_give_no_weight_gradient(variant):
    x, upstream = torch.randn(2, 8, 16, 16, 16)
    x[..., 6:], upstream[..., :7] = 0, 0
    weight = torch.randn(16, 16, 3, 3)
    zeros = assert_same_zeros(partial(F.conv2d, padding=1), [x, weight, upstream], *CONVOLUTION)
    assert zeros[2] == weight.numel()


def test_an_empty_region_gives_the_bias_itself(variant):
    x, bias = sparse(4, 16, 20, 20, pixels=0.03), torch.randn(70)
    is_empty = F.max_pool2d(x.abs().amax(1), 3, 1, 1) == 0
    with routed("convolution"):
        y = F.conv2d(x, torch.randn(70, 16, 3, 3), bias, padding=1)
    assert_identical(y.movedim(1, -1)[is_empty], bias.expand(int(is_empty.sum()), -1))


@pytest.mark.parametrize("channels", [16, 200])
def test_a_masked_filter_lets_nothing_through(channels, variant):
    weight = torch.randn(channels, channels, 3, 3)
    weight[:, :, 1, 1:] = weight[:, :, 2] = 0  # As PixelCNN's first layer has it.
    x, upstream = (sparse(3, channels, 12, 12, pixels=0.2) for _ in range(2))
    assert all(assert_same_zeros(partial(F.conv2d, padding=1), [x, weight, upstream])[:2])


def test_whole_numbers_are_counted_exactly(variant):
    x, weight = torch.randn(4, 16, 16, 16).sign(), torch.randn(16, 16, 3, 3).sign()
    with routed():
        ours = F.conv2d(x, weight, padding=1)
    assert_identical(ours, F.conv2d(x.double(), weight.double(), padding=1).float())


CONSTANTS = torch.tensor([0.1, 0.7, 3.3, 1000.1, -9999.9, 1e-20, 0])


@pytest.mark.parametrize("width", [3, 100, 768, 5000])
def test_layer_norm_of_a_constant_row_is_the_bias(width, variant):
    rows, bias = CONSTANTS[:, None].repeat(1, width).requires_grad_(), torch.randn(width)
    weight, upstream = torch.randn(width, requires_grad=True), torch.randn(rows.shape)
    with routed("native_layer_norm", "native_layer_norm_backward"):
        y = F.layer_norm(rows, [width], weight, bias, eps=1e-12)
        dx, dw = torch.autograd.grad(y, [rows, weight], upstream)
    assert_identical(y, bias.expand_as(y))
    assert_identical(dw, torch.zeros(width))
    g = (upstream * weight).double()
    assert_near(dx, (g - g.mean(1, keepdim=True)) * 1e6, 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", [3, 29])
def test_a_constant_channel_or_group_is_the_bias(side, dtype, variant):
    x = CONSTANTS.repeat_interleave(3)[:, None, None].repeat(5, 1, side, side)
    x = x.to(dtype, memory_format=torch.channels_last)
    weight, bias = torch.randn(2, 21)
    mean, variance = torch.ones(2, 21)
    with routed("native_batch_norm", "native_group_norm"):
        of_batch = F.batch_norm(x, mean, variance, weight, bias, True, momentum=1, eps=1e-12)
        of_groups = F.group_norm(x, 7, weight, bias, eps=1e-12)
    assert_identical([of_batch, of_groups], [bias.to(dtype)[:, None, None].expand_as(x)] * 2)
    assert_identical([mean, variance], [x[0, :, 0, 0].float(), torch.zeros(21)])


@pytest.mark.parametrize("operand", range(3))
def test_a_nan_behind_an_attention_mask_reaches_what_it_reaches_in_torch(operand):
    operands = list(torch.randn(3, 2, 2, 8, 16))
    operands[operand][1, 0, 7, 3] = torch.nan
    mask = torch.ones(8, 8, dtype=torch.bool)
    mask[7] = mask[:, 7] = False
    with routed():
        ours = F.scaled_dot_product_attention(*operands, mask)
    expected = F.scaled_dot_product_attention(*operands, mask)
    torch.testing.assert_close(ours, expected, equal_nan=True)
