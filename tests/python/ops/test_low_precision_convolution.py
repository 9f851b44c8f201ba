"""Convolutions of 16-bit images, against float64 on the same rounded operands."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from partition import task_counts
from support import assert_identical, assert_near, routed, scrambled
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

OPS = "convolution", "convolution_backward"
BF16 = torch.bfloat16


def geometry(rng, dims=2):
    return {
        "stride": rng.choices([1, 2, 3], k=dims),
        "padding": rng.choices([0, 1, 3], k=dims),
        "dilation": rng.choices([1, 1, 2], k=dims),
    }


# Each gives a function, and the shapes of its input and weight.


def depthwise(rng):
    channels, kernel = rng.choice([8, 19, 275]), rng.choice([3, 5, 7])
    convolve = partial(F.conv2d, groups=channels, stride=rng.choice([1, 2]), padding=kernel // 2)
    return convolve, (2, channels, 9, rng.choice([5, 23])), (channels, 1, kernel, kernel)


def unusual_depthwise(rng):
    convolve = partial(F.conv2d, groups=21, **geometry(rng))
    return convolve, (2, 21, 13, 14), (21, 1, *rng.choices([1, 2, 4], k=2))


def winograd(rng):
    channels, filters = rng.choices([12, 33, 70], k=2)
    convolve = partial(F.conv2d, padding=rng.choice([0, 1, 2]))
    return convolve, (4, channels, 12, 14), (filters, channels, 3, 3)


def narrow_pointwise(rng):
    channels, filters = rng.choices([3, 16, 72], k=2)
    return F.conv2d, (2, channels, 23, 25), (filters, channels, 1, 1)


def narrow(rng):
    convolve = partial(F.conv2d, **geometry(rng))
    return convolve, (2, 8, 30, 230), (rng.choice([3, 19]), 8, *rng.choices([2, 3], k=2))


def wide_pointwise(rng):
    channels, filters = rng.choices([37, 130], k=2)
    return F.conv2d, (3, channels, 5, 7), (filters, channels, 1, 1)


def patches(rng):
    samples, kernel = rng.choice([1, 6]), rng.choices([2, 3], k=2)
    return partial(F.conv2d, **geometry(rng)), (samples, 11, 13, 14), (131, 11, *kernel)


def transposed(rng):
    channels, size = rng.choice([(130, (5, 7)), (20, (19, 21))])
    convolve = partial(F.conv_transpose2d, stride=2, padding=rng.choice([0, 1]))
    return convolve, (3, channels, *size), (channels, 9, 4, 4)


def sequence(rng):
    groups = rng.choice([1, 2])
    convolve = partial(F.conv1d, groups=groups, **geometry(rng, 1))
    return convolve, (2, 11 * groups, rng.choice([300, 4200])), (50 * groups, 11, 3)


def transposed_sequence(rng):
    return partial(F.conv_transpose1d, **geometry(rng, 1)), (2, 50, 101), (50, 11, 3)


LAYERS = [
    depthwise,
    unusual_depthwise,
    winograd,
    narrow_pointwise,
    narrow,
    wide_pointwise,
    patches,
    transposed,
    sequence,
    transposed_sequence,
]
every_layer = pytest.mark.parametrize("layer", LAYERS)


def operands_of(layer, seed, dtype):
    """The function, and its input, weight and perhaps bias."""
    rng = random.Random(seed)
    convolve, images, weight = layer(rng)
    operands = [scrambled(rng, *images), scrambled(rng, *weight)]
    if seed % 2:
        operands.append(torch.randn(weight["transposed" in layer.__name__]))
    return convolve, [each.to(dtype) for each in operands]


def passes(convolve, operands, upstream=None):
    """The output and the gradients, and the output's gradient that they are for."""
    leaves = [each.detach().requires_grad_() for each in operands]
    output = convolve(*leaves)
    if upstream is None:
        generator = torch.Generator().manual_seed(1)
        upstream = torch.randn(output.shape, generator=generator).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)], upstream


def exact_passes(convolve, operands, upstream):
    wide = [each.to(upstream.dtype).double() for each in operands]
    return passes(convolve, wide, upstream.double())[0]


def assert_rounded_once(convolve, operands, *taken, **options):
    """Each element is an fp32 sum's, rounded to its own tensor's type. Returns the results."""
    with routed(*taken, **options):
        ours, upstream = passes(convolve, operands)
    for got, wanted in zip(ours, exact_passes(convolve, operands, upstream), strict=True):
        rounding, noise = torch.finfo(got.dtype).eps / 2, 1e-5 * wanted.abs().max().item()
        torch.testing.assert_close(got.double(), wanted, rtol=rounding, atol=noise)
    return ours


@every_layer
@pytest.mark.parametrize(("seed", "dtype"), [(0, BF16), (1, BF16), (3, torch.float16)])
def test_each_result_is_rounded_once(layer, seed, dtype, variant):
    assert_rounded_once(*operands_of(layer, seed, dtype), *OPS)


@every_layer
def test_on_each_tile(layer, tile):
    assert_rounded_once(*operands_of(layer, 5, BF16), *OPS)


@pytest.mark.parametrize("layer", [each for each in LAYERS if "transposed" not in each.__name__])
@pytest.mark.parametrize(("seed", "dtype"), [(7, BF16), (6, torch.float16)])
def test_under_autocast_the_weight_is_rounded_and_its_gradient_is_not(layer, seed, dtype, variant):
    convolve, (x, *parameters) = operands_of(layer, seed, torch.float32)
    output = assert_rounded_once(convolve, [x.to(dtype), *parameters], *OPS, dtype=dtype)[0]
    assert output.dtype == dtype


@pytest.mark.parametrize("layer", [depthwise, winograd, narrow_pointwise, wide_pointwise])
def test_under_autocast_only_the_weight_is_cast_and_only_once(layer):
    convolve, (x, weight) = operands_of(layer, 0, torch.float32)
    operands = [x.to(BF16), weight]
    with routed(*OPS, dtype="bf16"):
        upstream = passes(convolve, operands)[1]  # A kernel's first use checks it, with casts.
        with torch.profiler.profile() as profile:
            passes(convolve, operands, upstream)
    ops = [event.name for event in profile.events()]
    assert "aten::convolution_backward" in ops
    assert ops.count("aten::_to_copy") == 1


@pytest.mark.parametrize(
    ("convolve", "images", "weight"),
    [
        (partial(F.conv2d, stride=2), (2, 40, 70, 70), (128, 40, 5, 5)),  # Several slabs.
        (partial(F.conv2d, groups=64, padding=1), (1, 64, 3, 600), (64, 1, 3, 3)),  # Long rows.
        (partial(F.conv2d, groups=2), (2, 8, 6, 6), (6, 4, 3, 3)),
        (F.conv1d, (2, 3, 20), (5, 3, 4)),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_large_layers_and_those_that_are_widened(convolve, images, weight, autocast):
    x, *layer = torch.randn(images).bfloat16(), torch.randn(weight), torch.randn(weight[0])
    layer = layer if autocast else [each.bfloat16() for each in layer]
    assert_rounded_once(convolve, [x, *layer], dtype="bf16" if autocast else "fp32")


def test_a_layer_that_onednn_takes_where_the_cpu_has_bf16():
    operands = [torch.randn(1, 64, 42, 42).bfloat16(), torch.randn(64, 64, 5, 5).bfloat16().float()]
    with routed(dtype="bf16"):
        ours, upstream = passes(F.conv2d, operands)
    assert [result.dtype for result in ours] == [BF16, BF16, torch.float32]
    for got, wanted in zip(ours, exact_passes(F.conv2d, operands, upstream), strict=True):
        assert_near(got, wanted, torch.finfo(BF16).eps)


@pytest.mark.parametrize(
    ("images", "weight", "with_amx", "with_avx512_bf16"),
    [
        ((4, 16, 16, 16), (96, 16, 1, 1), "Streamed", "Streamed"),
        ((4, 40, 16, 16), (120, 40, 1, 1), "Gemm", "Streamed"),
        ((4, 80, 16, 16), (200, 80, 1, 1), "Gemm", "Gemm"),
        ((4, 32, 12, 12), (32, 32, 3, 3), "Gemm", "Winograd"),
        ((2, 8, 6, 6), (5, 8, 3, 3), "Gemm", "Gemm"),
        ((3, 20, 31), (24, 20, 3), "Gemm", "Gemm"),
    ],
)
def test_the_method_follows_the_tile(images, weight, with_amx, with_avx512_bf16, tile):
    operands = [torch.randn(images).bfloat16(), torch.randn(weight).bfloat16()]
    convolve = F.conv1d if len(images) == 3 else F.conv2d
    output = assert_rounded_once(convolve, operands, *OPS)[0]
    assert output.is_contiguous()
    with routed():
        kernels = task_counts(lambda: convolve(*operands))
    assert (with_amx if tile.endswith("amx") else with_avx512_bf16) in kernels


@every_layer
def test_the_number_of_threads_changes_no_bit(layer, set_threads):
    convolve, operands = operands_of(layer, 1, BF16)
    results = []
    for threads in (1, 7):
        set_threads(threads)
        with routed(*OPS):
            results.append(passes(convolve, operands)[0])
    assert_identical(*results)


@every_layer
def test_sums_of_zeros_are_zero(layer):
    convolve, (x, weight) = operands_of(layer, 2, BF16)
    x[..., 2:] = 0
    upstream = torch.randn(convolve(x.float(), weight.float()).shape).bfloat16()
    upstream[..., :-1] = 0
    with routed(*OPS):
        ours = passes(convolve, [x, weight], upstream)[0]
    expected = exact_passes(convolve, [x, weight], upstream)
    for got, wanted in zip(ours, expected, strict=True):
        assert_identical(got == 0, wanted == 0)
    assert not any(wanted.all() for wanted in expected)


@every_layer
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_what_they_reach_in_float64(layer, special):
    convolve, (x, weight) = operands_of(layer, 0, BF16)
    x[0, 1, ..., 2:5] = special
    with routed():
        ours, upstream = passes(convolve, [x, weight])
    for got, wanted in zip(ours, exact_passes(convolve, [x, weight], upstream), strict=True):
        assert_identical(got.isfinite(), wanted.isfinite())
    assert not ours[0].isfinite().all()


def test_changing_the_layout_keeps_every_bit(variant):
    x = torch.arange(-(2**15), 2**15).short().view(BF16).view(1, 64, 32, 32)
    with routed():
        y = F.conv2d(torch.zeros_like(x), torch.zeros(64, 1, 1, 1, dtype=BF16), groups=64).copy_(x)
        assert_identical(y.view(torch.int16), x.view(torch.int16))


def with_penalty(x, weight):
    (slope,) = torch.autograd.grad(F.conv2d(x, weight).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), weight)[0]


def with_batched_gradients(x, weight):
    y = F.conv2d(x, weight)
    return torch.autograd.grad(y, weight, torch.stack([y, -2 * y]), is_grads_batched=True)[0]


def with_a_mode_in_backward(x, weight):
    loss = F.conv2d(x, weight).square().sum()
    with FlopCounterMode(display=False):
        return torch.autograd.grad(loss, weight)[0]


def with_a_mode_in_one_pass_of_a_checkpoint(x, weight):
    loss = checkpoint(F.conv2d, x, weight, use_reentrant=False).square().sum()
    with FlopCounterMode(display=False):
        return torch.autograd.grad(loss, weight)[0]


def with_penalty_under_hooks(x, weight):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
        return with_penalty(x, weight)


def with_a_tangent(x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.conv2d(x, forward_ad.make_dual(weight, weight))).tangent


@pytest.mark.parametrize(
    "use",
    [
        with_penalty,
        with_batched_gradients,
        with_a_mode_in_backward,
        with_a_mode_in_one_pass_of_a_checkpoint,
        with_penalty_under_hooks,
        with_a_tangent,
    ],
)
def test_other_derivatives_under_autocast(use):
    operands = [torch.randn(shape, requires_grad=True) for shape in [(2, 9, 6, 7), (10, 9, 1, 1)]]
    with routed(dtype="bf16"):
        ours = use(*operands)
    assert_near(ours, use(*(each.double() for each in operands)), 0.02)


def test_without_autocast_mixed_types_are_refused():
    x, weight = torch.randn(2, 9, 6, 7).bfloat16(), torch.randn(10, 9, 1, 1)
    with routed(), pytest.raises(RuntimeError, match="type"):
        F.conv2d(x, weight)
    with routed(dtype="bf16"), pytest.raises(RuntimeError, match="to have 8 channels"):
        F.conv2d(x, weight[:, :8])
