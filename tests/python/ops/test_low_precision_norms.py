"""Norms over rows and softmax in 16 bits have float64's values, rounded, and torch's types."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_near, routed, scrambled

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16]),
    pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight"),
]
LAYER_NORM = "native_layer_norm", "native_layer_norm_backward"


def differentiate(function, inputs, upstream, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def assert_rounded_once(ours, expected):
    """Each element by itself, but for the error of fp32 arithmetic."""
    for got, wanted in zip(ours, expected, strict=True):
        limits = torch.finfo(got.dtype)
        slack = 2e-6 * wanted.abs().max().item() + limits.tiny * limits.eps
        torch.testing.assert_close(got.double(), wanted, rtol=limits.eps / 2, atol=slack)


def kinds(tensors):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]


def random_rows(seed, dtype):
    """An input, a gradient with zero rows, and the shape of a row."""
    chance = random.Random(seed)
    row = chance.choice([(5,), (16,), (333,), (2100,), (7, 9)])
    rows = chance.choice([(3,), (41, 7)])
    upstream = torch.randn(*rows, *row).to(dtype)
    upstream[1::3] = 0
    return scrambled(chance, *rows, *row).add_(1).to(dtype), upstream, row


@pytest.mark.parametrize("seed", range(5))
def test_layer_norm_with_fp32_weights(seed, dtype, variant):
    x, upstream, row = random_rows(seed, dtype)
    call = lambda x, w, b: F.layer_norm(x, row, w, b), [x, *torch.randn(2, *row)], upstream
    with routed(*LAYER_NORM):
        ours = differentiate(*call)
    assert_rounded_once(ours, differentiate(*call, torch.float64))
    assert kinds(ours) == kinds(differentiate(*call))
    assert not ours[1][1::3].any()


@pytest.mark.parametrize("seed", range(5))
def test_layer_norm_with_narrow_weights_has_narrow_statistics(seed, dtype, variant):
    x, upstream, row = random_rows(seed, dtype)
    weight, bias = torch.randn(2, *row).to(dtype)

    def backward(statistics, cast=lambda tensor: tensor):
        return torch.ops.aten.native_layer_norm_backward(
            cast(upstream), cast(x), row, *map(cast, [*statistics, weight, bias]), [True] * 3
        )

    with routed(*LAYER_NORM):
        output, *statistics = torch.native_layer_norm(x, row, weight, bias, 1e-5)
        gradients = backward(statistics)
    expected = torch.native_layer_norm(x.double(), row, weight.double(), bias.double(), 1e-5)
    assert_rounded_once([output, *statistics], expected)
    assert_rounded_once(gradients, backward(statistics, torch.Tensor.double))
    assert kinds(gradients) == kinds(backward(statistics))


@pytest.mark.parametrize("of_weight", [None, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("of_bias", [None, torch.float32, torch.bfloat16])
def test_layer_norm_takes_the_types_that_torch_does(of_weight, of_bias, dtype):
    parameters = [each and torch.randn(8).to(each) for each in (of_weight, of_bias)]

    def outcome():
        try:
            x = torch.randn(3, 8).to(dtype)
            return kinds(torch.native_layer_norm(x, [8], *parameters, 1e-5))
        except RuntimeError as error:
            return str(error)

    with routed():
        ours = outcome()
    assert ours == outcome()


@pytest.mark.parametrize("seed", range(6))
def test_rms_norm(seed, dtype, variant):
    x, upstream, row = random_rows(seed, dtype)
    weights = [[], [torch.randn(row)], [torch.randn(row).to(dtype)]][seed % 3]
    call = lambda x, w=None: F.rms_norm(x, row, w, 1e-5), [x.contiguous(), *weights], upstream
    with routed("rms_norm"):
        ours = differentiate(*call)
    assert_rounded_once(ours, differentiate(*call, torch.float64))
    assert kinds(ours) == kinds(differentiate(*call))


def test_rms_norm_has_torchs_default_eps_and_a_second_derivative(dtype):
    def slope(x):
        return torch.autograd.grad((F.rms_norm(x, [40]) * weight).sum(), x, create_graph=True)[0]

    weight, upstream, x = torch.randn(3, 6, 40).to(dtype)
    with routed("rms_norm"):
        ours = [F.rms_norm(x / 2000, [40]), *differentiate(slope, [x], upstream)]
    expected = [F.rms_norm(x / 2000, [40]), *differentiate(slope, [x], upstream, torch.float64)]
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("seed", range(5))
def test_softmax(seed, dtype, variant):
    x, upstream, _ = random_rows(seed, dtype)
    call = lambda x: x.softmax(-1), [x], upstream
    with routed("_softmax", "_softmax_backward_data"):
        output, gradient = differentiate(*call)
    slope = torch._softmax_backward_data(upstream.double(), output.double(), -1, torch.float64)
    assert_rounded_once([output, gradient], [x.double().softmax(-1), slope])
    assert kinds([output, gradient]) == kinds(differentiate(*call))


@pytest.mark.parametrize("length", [2**19, 2**19 + 1])
def test_softmax_over_a_very_long_row(length, dtype):
    x = (3 * torch.randn(length)).to(dtype)
    with routed():
        assert_near(x.softmax(0), x.double().softmax(0), torch.finfo(dtype).eps)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_stay_in_their_row_even_if_it_is_dead(special, dtype, variant):
    x, upstream = torch.randn(2, 4, 70).to(dtype)
    x[1::2, 69], upstream[2:] = special, 0
    for op, function in [
        ("native_layer_norm", lambda x: F.layer_norm(x, [70])),
        ("rms_norm", lambda x: F.rms_norm(x, [70])),
        ("_softmax", lambda x: x.softmax(-1)),
    ]:
        with routed(op):
            ours = differentiate(function, [x], upstream)
        expected = differentiate(function, [x], upstream)
        assert_identical([got.isnan() for got in ours], [wanted.isnan() for wanted in expected])


@pytest.mark.parametrize("name", ["gelu", "silu"])
def test_activations_round_every_value_once(name, dtype, variant):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[x.abs() < 30][3:]
    call = getattr(F, name), [x], torch.randn(len(x)).to(dtype)
    with routed(name, f"{name}_backward"):
        ours = differentiate(*call)
    assert_rounded_once(ours, differentiate(*call, torch.float64))
