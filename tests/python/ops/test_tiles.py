"""bf16 matmuls on each tile, against float64 on the same rounded inputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from partition import assert_fills_the_threads
from support import assert_identical, assert_near, routed, scrambled

import stoker

pytestmark = pytest.mark.usefixtures("tile")

BF16 = torch.bfloat16
ONE_ROUNDING = 0.51 * torch.finfo(BF16).eps
SIDES = [2, 5, 15, 16, 17, 31, 32, 33, 48, 49, 65, 100, 131, 390]
DEPTHS = [16, 17, 31, 32, 33, 63, 64, 130, 512, 513, 769, 1601]


def rounded(tensor):
    return tensor.detach().to(BF16).double()


def layer_and_gradients(layer, inputs, upstream):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = layer(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def linear_with_a_transposed_weight(x, weight, bias):
    return torch.addmm(bias, x, weight)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_and_threads(seed, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    (rows, columns), depth = rng.choices(SIDES, k=2), rng.choice(DEPTHS)
    batch = rng.choice([(), (), (2,)])
    a, b = (scrambled(rng, *batch, *shape).to(BF16) for shape in [(rows, depth), (depth, columns)])
    addend = torch.randn(rng.choice([(columns,), (rows, columns)])).to(BF16)
    factors = rng.choice([{}, {"alpha": -0.5}, {"beta": 2, "alpha": 3}])
    name = "baddbmm" if batch else "addmm"
    with routed(name):
        ours = getattr(torch, name)(addend, a, b, **factors)
    expected = getattr(torch, name)(addend.double(), a.double(), b.double(), **factors)
    assert_near(ours, expected, ONE_ROUNDING)


@pytest.mark.parametrize("seed", range(16))
def test_a_layer_writes_each_gradient_in_fp32_and_skips_zero_rows(seed, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    rows = rng.choice([3, 33, 150, 600, 3100])
    before, after = rng.choices([8, 17, 40, 70] + [200, 530] * (rows < 200), k=2)
    layer, shape = rng.choice(
        [(F.linear, (after, before)), (linear_with_a_transposed_weight, (before, after))]
    )
    # A zero row of the input adds nothing to the weight's gradient, but counts in the bias's.
    x, upstream = (torch.randn(rows, n) * (torch.rand(rows, 1) < 0.7) for n in (before, after))
    inputs = [x, torch.randn(shape), torch.randn(after)]
    with routed(dtype="bf16"):
        ours = layer_and_gradients(layer, inputs, upstream)
    expected = layer_and_gradients(layer, map(rounded, inputs), rounded(upstream))
    for got, wanted, tolerance in zip(ours, expected, [ONE_ROUNDING, *[2e-6] * 3], strict=True):
        assert_near(got, wanted, tolerance)
    assert not ours[1][~upstream.any(1)].any()


@pytest.mark.parametrize("layer", [F.linear, linear_with_a_transposed_weight])
def test_no_bit_depends_on_the_threads(layer, set_threads):
    """With more threads than cores, some finish early and take rows from the others."""
    inputs = torch.randn(600, 200), torch.randn(200, 200), torch.randn(200)
    upstream, results = torch.randn(600, 200) * (torch.rand(600, 1) < 0.9), []
    for threads in (1, 2, 3, 5, 9):
        set_threads(threads)
        with routed(dtype="bf16"):
            results.append(layer_and_gradients(layer, inputs, upstream))
    assert_identical(results[1:], results[:1] * 4)


def test_subnormal_results_do_not_depend_on_the_threads(set_threads):
    a, b = (torch.randn(shape).mul(2**-60).to(BF16) for shape in [(32, 2048), (2048, 96)])
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        with routed("addmm"):
            results.append(torch.addmm(torch.zeros(96, dtype=BF16), a, b, alpha=2**-12))
    assert results[0].any()
    assert_identical(results[1:], results[:1] * 2)


def test_a_weight_from_inference_mode_is_left_to_autocast():
    with torch.inference_mode():
        weight, filters = torch.randn(20, 7), torch.randn(5, 4, 3)
    x = torch.randn(1, 4, 20, requires_grad=True)

    def gradient():
        outputs = torch.addmm(torch.zeros(7), x[0], weight), F.conv1d(x, filters)
        return torch.autograd.grad(sum(output.sum() for output in outputs), x)[0]

    with torch.autocast("cpu", BF16):
        expected = gradient()
    with routed(dtype="bf16"):
        ours = gradient()
    assert_near(ours, expected, 2 * ONE_ROUNDING)


def test_a_tall_result_of_several_slices():
    a, b = torch.randn(1300, 800).to(BF16), torch.randn(800, 40).to(BF16)
    with routed("mm"):
        ours = a @ b
    assert_near(ours, a.double() @ b.double(), ONE_ROUNDING)


@pytest.mark.parametrize("rows", [4, 70])
@pytest.mark.parametrize("layer", [F.linear, linear_with_a_transposed_weight])
def test_a_frozen_layer_copies_neither_operand_and_rounds_as_a_trained_one(layer, rows):
    x, weight, bias = torch.randn(rows, 200), torch.randn(200, 200), torch.randn(200)
    with routed(dtype="bf16"):
        trained = layer(x, weight.clone().requires_grad_(), bias)
        with torch.profiler.profile(profile_memory=True) as profile:
            frozen = layer(x, weight, bias)
    assert_identical(frozen, trained.detach())
    casts = [event.cpu_memory_usage for event in profile.events() if event.name == "aten::_to_copy"]
    assert 0 < max(casts) <= bias.nbytes


def test_every_normal_value_is_read_and_written_as_torch_does():
    values = torch.arange(-(2**15), 2**15).short().view(BF16)
    values = values[values.isfinite() & (values.abs() >= torch.finfo(BF16).tiny)].view(-1, 32)
    identity = torch.eye(32, dtype=BF16)
    with routed("mm"):
        assert_identical([values @ identity, (identity @ values.t()).t()], [values, values])


def test_fp32_operands_are_rounded_to_nearest_even():
    kept = torch.randn(64, 64).to(BF16).float().view(torch.int32)
    dropped = torch.tensor([0x8000, 0x7FFF, 0x8001, 0xFFFF], dtype=torch.int32).repeat(16)
    values, identity = (kept | dropped).view(torch.float32), torch.eye(64)
    with routed("linear", dtype="bf16"):
        ours = [F.linear(values, identity), F.linear(identity, values).t()]
        ours.append(F.linear(identity, values.t()))
    assert_identical(ours, [values.to(BF16)] * 3)


@pytest.mark.parametrize("seed", range(6))
def test_nan_and_infinity_spread_as_in_torch(seed):
    rng = random.Random(seed)
    a, b = scrambled(rng, 37, 45).to(BF16), scrambled(rng, 45, 70).to(BF16)
    a[2, 44], a[36, 0], b[5, 69], b[44, 3] = torch.nan, torch.inf, -torch.inf, torch.inf
    with routed("mm"):
        # What this leaves in the workspace must not reach the padding of the next.
        torch.full((80, 90), torch.nan, dtype=BF16) @ torch.full((90, 99), torch.nan, dtype=BF16)
        ours = a @ b
    torch.testing.assert_close(ours, (a.double() @ b.double()).to(BF16), equal_nan=True)


@pytest.mark.parametrize("format", ["q8_0", "nf4"])
@pytest.mark.parametrize(("rows", "before", "after"), [(40, 100, 75), (70, 640, 130)])
def test_quantised_weights_are_read_directly(format, rows, before, after):
    layer = torch.nn.Sequential(torch.nn.Linear(before, after, bias=False)).requires_grad_(False)
    stoker.quant.quantize_frozen(layer, format)
    weight = rounded(layer[0].weight.clone() + 0)
    x, upstream = torch.randn(rows, before), torch.randn(rows, after)
    with routed(dtype="bf16"):
        output, dx = layer_and_gradients(layer, [x], upstream)
    assert_near(output, F.linear(rounded(x), weight), ONE_ROUNDING)
    assert_near(dx, rounded(upstream) @ weight, 2e-6)


def test_fp8_operands_are_exact_in_bf16():
    inputs = [torch.randn(70, 100), torch.randn(45, 100)]
    upstream = torch.randn(70, 45)
    with routed("linear", dtype="fp8"):
        ours = layer_and_gradients(F.linear, inputs, upstream)
        stoker.pin_cpu_variant("portable")
        by_fma = layer_and_gradients(F.linear, inputs, upstream)
    for got, wanted in zip(ours, by_fma, strict=True):
        assert_near(got, wanted, 2e-6)


def sums_in_the_order_of(tile, a, b):
    """Products of bf16 are exact in fp32, so only the order of the sums decides the bits."""
    terms, sums = a.float().t()[:, :, None] * b.float()[:, None, :], 0
    if tile.endswith("amx"):
        for step in terms.split(32):
            sums = sums + (sum(step[0::2]) + sum(step[1::2]))
    else:
        for even, odd in terms.split(2):
            sums = sums + odd + even
    return sums


def test_the_sums_have_the_bits_of_the_instructions(tile):
    upstream, x = torch.randn(96, 40).to(BF16), torch.randn(96, 50).to(BF16)
    with routed("linear", dtype="bf16"):
        ours = layer_and_gradients(F.linear, [x, torch.randn(40, 50)], upstream)[2]
    # No AVX-512 BF16 hardware has been compared with Intel's description, and AMD's may differ.
    tolerance = 1e-6 if tile == "avx512_bf16" else 0
    assert_near(ours, sums_in_the_order_of(tile, upstream.t(), x), tolerance)


def test_a_layer_and_its_gradients_fill_many_threads():
    inputs = [torch.randn(1024, 384), torch.randn(384, 384), torch.randn(384)]
    with routed("linear", dtype="bf16"):
        assert_fills_the_threads(
            lambda: layer_and_gradients(F.linear, inputs, torch.randn(1024, 384)), "Gemm"
        )
