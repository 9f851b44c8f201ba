"""fp32 matmuls on AMX, which splits each operand into three bf16 parts, are as right as fp32."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_matches_float64, routed, scrambled

import stoker

pytestmark = pytest.mark.usefixtures("amx")

SIDES = [64, 65, 79, 80, 81, 97, 130, 193, 400]
FLOAT = torch.finfo(torch.float32)
SMALLEST = 2.0**-149


def in_each_layout(a, b):
    """a b, with each operand stored by rows and by columns."""
    with routed("mm"):
        return [x @ y for x in (a, a.t().contiguous().t()) for y in (b, b.t().contiguous().t())]


def assert_right_in_each_element(a, b):
    """Each error is small beside that element's own terms, and not only beside the largest."""
    expected = a.double() @ b.double()
    limit = 4 * FLOAT.eps * (a.double().abs() @ b.double().abs()) + SMALLEST
    for ours in in_each_layout(a, b):
        assert ((ours.double() - expected).abs() <= limit).all()


def powers_of_two(low, high, *shape):
    return 2.0 ** torch.randint(low, high + 1, shape)


def test_the_operands_are_split():
    a, b = torch.randn(64, 64), torch.randn(64, 64)
    split = in_each_layout(a, b)
    assert_identical(split[1:], split[:1] * 3)
    stoker.pin_cpu_variant("portable")
    assert (split[0] - in_each_layout(a, b)[0]).abs().max() > 0


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_strides_and_threads(seed, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    rows, depth, columns = rng.choices(SIDES, k=3)
    batch = rng.choice([(), (), (2,)])
    a, b = scrambled(rng, *batch, rows, depth), scrambled(rng, *batch, depth, columns)
    addend = scrambled(rng, *rng.choice([(columns,), (rows, columns)]))
    factors = rng.choice([{}, {"alpha": -0.5}, {"beta": 2, "alpha": 3}])
    name = "baddbmm" if batch else "addmm"
    assert_matches_float64(lambda *t: getattr(torch, name)(*t, **factors), (addend, a, b), name)


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("depth", [64, 768, 5000])
def test_the_error_is_no_larger_than_that_of_multiply_adds(depth, mean):
    a, b = torch.randn(64, depth) + mean, torch.randn(depth, 64) + mean
    with routed("mm"):
        split = a @ b
        stoker.pin_cpu_variant("portable")
        by_fma = a @ b
    expected = a.double() @ b.double()
    assert (split - expected).norm() <= 1.1 * (by_fma - expected).norm()


@pytest.mark.parametrize("reach", [10, 30, 60])
def test_badly_scaled_rows_columns_and_depths(reach):
    a = torch.randn(70, 200) * powers_of_two(-reach, reach, 70, 1)
    b = torch.randn(200, 90) * powers_of_two(-reach, reach, 90)
    assert_right_in_each_element(a, b)
    by_depth = powers_of_two(-reach, reach, 200)
    assert_right_in_each_element(a * by_depth, b / by_depth[:, None])
    assert_right_in_each_element(
        *(torch.randn(80, 80) * powers_of_two(-reach, reach, 80, 80) for _ in range(2))
    )


def test_terms_that_cancel():
    x, y = torch.randn(70, 100) * 1e4, torch.randn(100, 70)
    a = torch.cat([x, -x + torch.randn(70, 100) * 1e-2], 1)
    assert_right_in_each_element(a, torch.cat([y, y]))


@pytest.mark.parametrize(
    ("of_a", "of_b"), [(-140, 0), (-125, 0), (-140, 100), (-110, 110), (-63, -63), (-70, -70)]
)
def test_tiny_and_subnormal_values(of_a, of_b):
    a, b = (
        torch.ldexp(torch.randn(64, 64).double(), torch.tensor(n)).float() for n in (of_a, of_b)
    )
    assert (a.double() @ b.double()).float().count_nonzero() > 4000
    assert_right_in_each_element(a, b)
    assert_right_in_each_element(b, a)


def test_any_finite_float_passes_through_an_identity_unchanged():
    values = torch.randint(-(2**31), 2**31, (256, 64)).int().view(torch.float32).nan_to_num(1.0)
    values[0, :4] = torch.tensor([FLOAT.max, FLOAT.min, FLOAT.tiny, SMALLEST])
    assert_identical(in_each_layout(values, torch.eye(64)), [values] * 4)
    assert_identical(in_each_layout(torch.eye(64), values.t()), [values.t()] * 4)


@pytest.mark.parametrize(("of_a", "of_b"), [(4, 4), (500, 500), (2**17, 1), (1, 2**17)])
def test_whole_numbers_are_exact(of_a, of_b):
    a, b = (torch.randint(-most, most + 1, (64, 64)) for most in (of_a, of_b))
    assert_identical(in_each_layout(a.float(), b.float()), [(a @ b).float()] * 4)


def test_an_element_whose_terms_are_all_zero_is_zero():
    a, b = (torch.randn(100, 100) * (torch.rand(100, 100) < 0.1) for _ in range(2))
    has_terms = (a != 0).float() @ (b != 0).float() > 0
    assert_identical([ours != 0 for ours in in_each_layout(a, b)], [has_terms] * 4)


@pytest.mark.parametrize("seed", range(8))
def test_nan_infinity_and_overflow_are_as_in_torch(seed):
    rng = random.Random(seed)
    rows, depth, columns = rng.choices(SIDES, k=3)
    a, b, addend = scrambled(rng, rows, depth), scrambled(rng, depth, columns), torch.randn(rows, 1)
    all_ones = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    for special in (torch.nan, all_ones, torch.inf, -torch.inf, 1e30):
        a[rng.randrange(rows), rng.randrange(depth)] = special
        b[rng.randrange(depth), rng.randrange(columns)] = special
    a[rng.randrange(rows)] = 0
    expected = [a @ b, torch.addmm(addend, a, b)]
    with routed("mm", "addmm"):
        ours = [a @ b, torch.addmm(addend, a, b)]
    torch.testing.assert_close(ours, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_no_bit_depends_on_the_threads_even_where_sums_are_handed_over(set_threads):
    x, weight = torch.randn(300, 200), torch.randn(150, 200)
    upstream = torch.randn(300, 150) * (torch.rand(300, 1) < 0.8)
    x[7] *= 1e30
    weight[:, 100] *= 1e-35
    upstream[200, 3] = 1e33
    expected = [x.double() @ weight.double().t(), upstream.double() @ weight.double()]
    results = []
    for threads in (1, 2, 5, 9):
        set_threads(threads)
        with routed("mm"):
            results.append([F.linear(x, weight), upstream @ weight, upstream.t() @ x])
    assert_identical(results[1:], results[:1] * 3)
    for ours, wanted in zip(results[0], expected, strict=False):
        assert ((ours - wanted).abs() <= 2e-6 * wanted.abs().amax(1, keepdim=True)).all()


def test_a_covariance_is_exactly_symmetric():
    x = torch.randn(2, 100, 150)
    with routed("mm", "bmm"):
        results = [x @ x.mT, x[0].t() @ x[0], (x[0] / -4) @ x[0].t().contiguous()]
    assert_identical(results, [result.mT for result in results])


def test_zero_rows_change_no_bit_of_the_others():
    a, b = torch.randn(100, 100), torch.randn(100, 90)
    with routed("mm"):
        whole = a @ b
        a[30:] = 0
        assert_identical((a @ b)[:30], whole[:30])
