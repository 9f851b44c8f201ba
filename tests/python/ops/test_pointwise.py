"""Sums, products and tanh in 16 bits and in mixed types have torch's bits, types and strides."""

import operator
import random

import pytest
import torch
from partition import assert_fills_the_threads
from support import routed, scrambled

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert torch.equal(ours.signbit() & (ours == 0), expected.signbit() & (expected == 0))


def assert_as_torch(function, *taken):
    with routed(*taken):
        ours = function()
    assert_same(ours, function())


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@each_half
def test_every_value(dtype, variant):
    x = every_value(dtype)
    others = x[torch.randperm(len(x))], -x, torch.randn(len(x))
    for other in others:
        assert_as_torch(lambda other=other: x + other, "add")
        assert_as_torch(lambda other=other: other.clone().add_(x), "add_")
        assert_as_torch(lambda other=other: other * x, "mul")
    for number in (0.044715, -3.0, 1e30, torch.nan):
        assert_as_torch(lambda number=number: number * x, "mul")


@each_half
def test_tanh_is_float64s_but_for_one_rounding(dtype, variant):
    x = every_value(dtype)
    with routed("tanh"):
        ours = x.tanh()
    rounding = torch.finfo(dtype).eps / 2 + 2e-7
    torch.testing.assert_close(
        ours.double(), x.double().tanh(), rtol=rounding, atol=0, equal_nan=True
    )
    assert torch.equal(ours.signbit()[x == 0], x.signbit()[x == 0])


@each_half
def test_random_shapes_layouts_and_broadcasts(dtype, variant, set_threads):
    chance = random.Random(0)
    set_threads(3)

    def operand(shape, dtype):
        shape = [size if chance.random() < 0.85 else 1 for size in shape]
        shape = shape[chance.choice([0, 0, 0, 1]) :]
        values = scrambled(chance, *shape) if chance.random() < 0.4 else torch.randn(shape)
        return torch.empty_strided(shape, values.stride(), dtype=dtype).copy_(values)

    taken = 0
    for _ in range(60):
        shape = [chance.choice([1, 3, 5]) for _ in range(chance.randint(0, 3))]
        shape += [chance.choice([40, 67]), chance.choice([33, 64, 130])]
        a, b = chance.sample(
            [operand(shape, dtype), operand(shape, chance.choice([dtype, torch.float32]))], 2
        )
        calls = [(operator.add, a, b), (operator.mul, a, b), (operator.mul, a, 0.3)]
        with routed() as accelerator:
            results = [function(*operands) for function, *operands in calls]
            of_tanh = a.tanh().stride()
        assert of_tanh == a.tanh().stride()
        for ours, (function, *operands) in zip(results, calls, strict=True):
            assert_same(ours, function(*operands))
        taken += "add" in accelerator.report().ops
    assert taken >= 10


@each_half
def test_other_calls_are_torchs(dtype):
    x, wide = torch.randn(80, 64).to(dtype), torch.randn(80, 64)
    for function in [
        lambda: x.add(wide, alpha=0.3),
        lambda: x.clone().add_(wide),
        lambda: x + 0.3,
        lambda: x * 3,
        lambda: x * torch.tensor(0.3),
        lambda: x + wide.double(),
        lambda: x.half() * x.bfloat16(),
        lambda: x + wide[:0, None],
        lambda: x + x.to_sparse(),
    ]:
        assert_as_torch(function)


def test_a_sum_in_place_is_checked_and_recorded_as_torchs_is():
    x = torch.randn(80, 64).bfloat16()
    leaf = x.clone().requires_grad_()
    with routed("add_"):
        with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
            x[0].clone().add_(x)
        with pytest.raises(RuntimeError, match="single memory location"):
            x[1:].add_(x[:-1])
        saved = leaf.exp()
        assert saved.add_(x) is saved
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


def test_the_gradient_of_a_mean_over_rows():
    x, upstream = torch.randn(7, 9, 100, requires_grad=True), torch.randn(9, 7).t()
    assert_as_torch(lambda: torch.autograd.grad(x.mean(-1), x, upstream)[0])


def test_a_residual_sum_fills_many_threads():
    x = torch.randn(2048, 1024)
    with routed("add"):
        assert_fills_the_threads(lambda: x + x.bfloat16(), "Pointwise")
