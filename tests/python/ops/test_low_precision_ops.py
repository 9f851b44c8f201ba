"""Ops in 16 and 8 bits, against float64 on the same rounded inputs."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_near, is_floating, routed, scrambled

import stoker

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
pytestmark = pytest.mark.usefixtures("variant")


def run(function, inputs, upstream=None):
    leaves = [x.detach().requires_grad_() if is_floating(x) else x for x in inputs]
    output = function(*leaves)
    upstream = torch.randn(output.shape).to(output.dtype) if upstream is None else upstream
    gradients = torch.autograd.grad(output, list(filter(is_floating, leaves)), upstream)
    return [output.detach(), *gradients], upstream


def assert_rounded(function, inputs, dtype, *taken, roundings=1):
    """Results are float64's, but for so many roundings to `dtype`."""
    with routed(*taken):
        ours, upstream = run(function, inputs)
    wide = [x.double() if is_floating(x) else x for x in inputs]
    for got, wanted in zip(ours, run(function, wide, upstream.double())[0], strict=True):
        assert_near(got, wanted, roundings * 0.51 * torch.finfo(dtype).eps)
    assert ours[0].dtype == dtype


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@each_half
def test_every_value_is_read_and_written_as_torch_does(dtype):
    values = every_value(dtype)[:, None]
    factors = torch.tensor([[1, 0.3, 3, 1e-3, 7, 0.5, 1.5, 9, 11]], dtype=dtype)
    with routed("mm"):
        ours = values @ factors, (factors.t() @ values.t()).t()
    expected = (values.float() * factors.float()).to(dtype)
    torch.testing.assert_close(ours, (expected, expected), rtol=0, atol=0, equal_nan=True)


@each_half
@pytest.mark.parametrize("seed", range(12))
def test_products_in_any_layout(dtype, seed, set_threads):
    chance = random.Random(seed)
    set_threads(chance.choice([1, 2, 5]))
    rows, columns = (chance.choice([1, 7, 50, 131, 700]) for _ in range(2))
    depth = chance.choice([1, 19, 400, 1700])
    a, b = (scrambled(chance, *shape).to(dtype) for shape in [(rows, depth), (depth, columns)])
    assert_rounded(torch.addmm, [torch.randn(columns).to(dtype), a, b], dtype, "addmm", "mm")
    batches = [
        scrambled(chance, 3, *shape).to(dtype) for shape in [(9, 33), (9, depth), (depth, 33)]
    ]
    assert_rounded(partial(torch.baddbmm, beta=0.5, alpha=2), batches, dtype, "baddbmm", "bmm")


@each_half
@pytest.mark.parametrize("shape", [(5,), (70, 33), (3, 41, 600)])
def test_a_linear_layer_rounds_its_fp32_operands_and_saves_no_copy_of_the_weight(dtype, shape):
    inputs = [torch.randn(shape), torch.randn(45, shape[-1]), torch.randn(45)]
    saved = []
    with (
        routed("linear", dtype=dtype),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        ours, upstream = run(F.linear, inputs)
    wide = [x.to(dtype).double() for x in inputs]
    expected = run(F.linear, wide, upstream.double())[0]
    rounding = 0.51 * torch.finfo(dtype).eps
    for got, wanted, tolerance in zip(
        ours, expected, [rounding, 2e-6, 2e-6, rounding], strict=True
    ):
        assert_near(got, wanted, tolerance)
    assert [saved[0].dtype, saved[1].data_ptr()] == [dtype, inputs[1].data_ptr()]


def test_layers_share_the_cast_of_an_input_until_it_changes():
    x, weight = torch.randn(4, 5, requires_grad=True) * 1, torch.eye(5, requires_grad=True)
    saved = []
    with (
        routed("linear", dtype="bf16"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        first, second = F.linear(x, weight), F.linear(x, weight)
        assert saved[0].data_ptr() == saved[2].data_ptr()
        x.data.neg_()
        assert_identical(F.linear(x, weight), -first)
    assert_identical(first, second)


def in_fp8(tensor, dtype):
    scale = torch.tensor(torch.finfo(dtype).max) / tensor.abs().max().float()
    return (tensor.float() * scale).to(dtype).double() / scale.double()


@pytest.mark.parametrize("forward", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_fp8_scales_each_operand_by_its_maximum_and_saves_8_bits(forward, size):
    x, weight, bias = (
        torch.randn(3, 41, 430) ** 3 * size,
        torch.randn(45, 430),
        torch.randn(45) * size,
    )
    saved = []
    with (
        routed("linear", dtype=forward),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        ours, upstream = run(F.linear, [x, weight, bias], torch.randn(3, 41, 45) ** 5 / size)
    wide = [in_fp8(x, forward), in_fp8(weight, forward), bias.double()]
    expected = run(F.linear, wide, in_fp8(upstream, torch.float8_e5m2))[0]
    for got, wanted in zip(ours, [*expected[:3], upstream.double().sum((0, 1))], strict=True):
        assert_near(got, wanted, 2e-6)
    assert [tensor.dtype for tensor in saved] == [forward, forward]


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("op", ["matmul", "addmm"])
def test_a_product_with_a_parameter_is_a_linear_layer_too(dtype, op):
    x, weight, upstream = torch.randn(9, 20), torch.randn(20, 7), torch.randn(9, 7)
    product = torch.matmul if op == "matmul" else partial(torch.addmm, torch.zeros(7))
    with routed(op, dtype=dtype):
        ours = run(product, [x, weight], upstream)[0]
        output, dx, dw = run(F.linear, [x, weight.t().contiguous()], upstream)[0]
    torch.testing.assert_close(ours, [output, dx, dw.t()])


def test_fp8_takes_zeros_and_a_frozen_weight():
    x = torch.zeros(4, 5, requires_grad=True)
    with routed("linear", dtype="fp8"):
        output = F.linear(x, torch.ones(3, 5))
    output.sum().backward()
    torch.testing.assert_close((output, x.grad), (torch.zeros(4, 3), torch.full((4, 5), 3.0)))


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_linear_layer_has_a_second_derivative(dtype):
    def penalty(x, weight):
        (slope,) = torch.autograd.grad(F.linear(x, weight).square().sum(), x, create_graph=True)
        return slope.square().sum().float()

    inputs = [torch.randn(2, 30, 40), torch.randn(20, 40)]
    with routed("linear", dtype=dtype):
        ours = run(penalty, inputs, torch.ones(()))[0]
    for got, wanted in zip(ours, run(penalty, inputs, torch.ones(()))[0], strict=True):
        assert_near(got, wanted, 0.1 if dtype == "fp8" else 0.02)


@each_half
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "bias"])
def test_attention(dtype, kind):
    inputs = [torch.randn(2, heads, 70, 24).to(dtype) for heads in (4, 2, 2)]
    masks = {"bool": torch.rand(70, 70) < 0.7, "bias": torch.randn(2, 1, 70, 70).to(dtype)}

    def attend(q, k, v):
        mask = masks[kind].to(q.dtype) if kind == "bias" else masks.get(kind)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=kind == "causal", enable_gqa=True
        )

    assert_rounded(attend, inputs, dtype, "scaled_dot_product_attention", roundings=2)


@each_half
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (partial(F.conv2d, padding=1), [(4, 16, 12, 12), (20, 16, 3, 3), (20,)]),
        (partial(F.conv2d, stride=2, groups=16), [(2, 16, 9, 9), (16, 1, 3, 3)]),
        (F.conv1d, [(2, 3, 20), (5, 3, 4), (5,)]),
        (F.conv_transpose3d, [(1, 2, 3, 4, 5), (2, 3, 2, 2, 2)]),
    ],
)
def test_convolutions(dtype, function, shapes):
    assert_rounded(function, [torch.randn(shape).to(dtype) for shape in shapes], dtype)


@each_half
@pytest.mark.parametrize("name", ["gelu", "silu"])
def test_activations(dtype, name):
    assert_rounded(getattr(F, name), [torch.randn(37, 1001).to(dtype)], dtype, name)


@each_half
def test_norms_over_channels_with_fp32_weights(dtype):
    x = (torch.randn(5, 18, 7, 9) + 3).to(dtype, memory_format=torch.channels_last)
    inputs = [x, torch.randn(18), torch.randn(18)]
    assert_rounded(lambda x, w, b: F.group_norm(x, 3, w, b), inputs, dtype, "native_group_norm")
    assert_rounded(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True), inputs, dtype, "native_batch_norm"
    )


@each_half
def test_dropout_draws_the_masks_of_fp32(dtype):
    def dropped(x):
        torch.manual_seed(1)
        with routed("dropout"):
            return run(partial(F.dropout, p=0.5), [x], torch.ones_like(x))[0]

    x = torch.randn(33, 101).to(dtype)
    assert_identical(dropped(x), [result.to(dtype) for result in dropped(x.float())])


@each_half
def test_cross_entropy_reads_narrow_logits_and_gives_an_fp32_loss_under_autocast(dtype):
    logits, targets = (4 * torch.randn(37, 1001)).to(dtype), torch.randint(1001, (37,))
    loss = partial(F.cross_entropy, reduction="none", label_smoothing=0.1)
    assert_rounded(loss, [logits, targets], dtype, "cross_entropy_loss")
    expected = loss(logits.double(), targets)
    with routed("cross_entropy_loss", dtype=dtype):
        assert_near(loss(logits, targets), expected, 2e-6)
        logits[3, 5] = math.nan
        assert loss(logits, targets).isnan().nonzero().tolist() == [[3]]


@each_half
def test_linear_cross_entropy_follows_autocast(dtype):
    inputs = [torch.randn(50, 32).to(dtype), torch.randn(300, 32) / 4, torch.randint(300, (50,))]
    with routed(dtype=dtype):
        ours, upstream = run(stoker.linear_cross_entropy, inputs)
    expected = run(lambda x, w, t: F.cross_entropy(F.linear(x.float(), w), t), inputs, upstream)[0]
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 4 * torch.finfo(dtype).eps)


def test_outside_a_scope_autocast_is_torchs_own():
    x, weight, targets = torch.randn(9, 20), torch.randn(7, 20), torch.arange(9) % 7
    with routed("linear", dtype="bf16"):
        F.linear(x, weight)
    with torch.autocast("cpu"):
        logits = F.linear(x, weight)
        loss = F.cross_entropy(logits, targets)
    assert_identical(logits, F.linear(x.bfloat16(), weight.bfloat16()))
    assert_identical(loss, F.cross_entropy(logits.float(), targets))
