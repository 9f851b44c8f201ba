import gc
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from partition import assert_fills_the_threads
from support import (
    assert_identical,
    assert_matches_float64,
    assert_near,
    assert_same_specials,
    results_and_gradients,
    routed,
    scrambled,
)

import stoker

OP = "scaled_dot_product_attention"
attend = F.scaled_dot_product_attention


def random_mask(rng, samples, heads, queries, keys):
    shape = rng.choice(
        [
            (queries, keys),
            (samples, 1, 1, keys),
            (samples, 1, queries, keys),
            (1, heads, queries, keys),
            (samples, heads, queries, 1),
        ]
    )
    visible = scrambled(rng, *shape) > -0.5
    if shape[-1] > 1:
        visible[..., rng.randrange(keys) :][..., 1 : rng.choice([1, 200])] = False
    if rng.random() < 0.5:
        return visible
    bias = scrambled(rng, *shape) * rng.choice([0, 1])
    return bias.masked_fill(~visible, -torch.inf)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_layouts_and_masks(seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    samples, key_heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.choice([1, 1, 3])
    queries, keys = rng.choice([4, 17, 64, 65, 150]), rng.choice([2, 33, 128, 129, 300])
    key_size = rng.choice([3, 16, 40, 64, 130])
    value_size = rng.choice([key_size, key_size, 9])
    inputs = [
        scrambled(rng, samples, key_heads * group, queries, key_size),
        scrambled(rng, samples, key_heads, keys, key_size),
        scrambled(rng, samples, key_heads, keys, value_size),
    ]
    kind = rng.choice(["plain", "causal", "masked", "masked"])
    mask = random_mask(rng, samples, key_heads * group, queries, keys) if kind == "masked" else None
    options = {
        "is_causal": kind == "causal",
        "enable_gqa": group > 1,
        "scale": rng.choice([None, 0.2]),
    }

    def function(q, k, v):
        typed = mask.to(q) if mask is not None and mask.is_floating_point() else mask
        return attend(q, k, v, typed, **options)

    # A query that sees one key has a gradient of exactly zero, so errors count against the inputs.
    assert_matches_float64(function, inputs, OP, tolerance=5e-6, floor=1.0)


@pytest.mark.parametrize("scale", [0, 1])
def test_the_lowest_float_hides_a_key(scale, variant):
    hidden = torch.rand(2, 1, 70, 150) < 0.5
    bias = (torch.randn(70, 150) * scale).masked_fill(hidden, torch.finfo(torch.float32).min)
    inputs = [torch.randn(2, 3, length, 20) for length in (70, 150, 150)]
    assert_matches_float64(lambda q, k, v: attend(q, k, v, bias.to(q)), inputs, OP, tolerance=5e-6)


def test_more_keys_than_stay_packed(variant):
    inputs = [torch.randn(1, 1, length, 128) for length in (70, 700, 700)]
    assert_matches_float64(attend, inputs, OP, tolerance=5e-6)


def test_the_largest_head_size(variant):
    assert_matches_float64(
        attend, [torch.randn(1, 1, 130, 512) for _ in range(3)], OP, tolerance=5e-6
    )


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_applies_one_fair_mask_forward_and_backward(causal, variant):
    q, k, v = (torch.randn(2, 3, length, 20) for length in (70, 150, 150))
    dropped = partial(attend, dropout_p=0.25, is_causal=causal)
    with routed(OP):
        torch.manual_seed(1)
        kept = dropped(q, k, torch.eye(150).expand(2, 3, 150, 150)) != 0
        torch.manual_seed(1)
        ours = results_and_gradients(dropped, (q, k, v), torch.float32)
        torch.manual_seed(1)
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
        twice = torch.autograd.grad(dropped(*leaves).square().sum(), leaves, create_graph=True)
    visible = torch.ones(70, 150).tril(0 if causal else 150).bool()

    def by_hand(q, k, v):
        weights = (q @ k.mT / math.sqrt(20)).masked_fill(~visible, -torch.inf).softmax(-1)
        return (weights * kept / 0.75) @ v

    expected = results_and_gradients(by_hand, (q, k, v), torch.float64)
    expected += torch.autograd.grad(by_hand(*leaves).square().sum(), leaves)
    for got, wanted in zip([*ours, *twice], expected, strict=True):
        assert_near(got, wanted, 5e-6)
    draws = kept[..., visible].flatten(0, 1).double() - 0.75
    assert abs(draws.mean()) < 5 * math.sqrt(0.1875 / draws.numel())
    assert abs((draws[:-1] * draws[1:]).mean()) < 5 * 0.1875 / math.sqrt(draws[1:].numel())


def test_a_row_that_is_masked_by_a_huge_number_attends_evenly_as_in_torch(variant):
    mask = torch.zeros(5, 7)
    mask[2] = torch.finfo(torch.float32).min
    inputs = [torch.randn(1, 1, length, 8) for length in (5, 7, 7)]
    assert_matches_float64(
        lambda q, k, v: attend(q, k, v, mask.to(q))[..., [0, 1, 3, 4], :], inputs, OP
    )
    with routed(OP):
        assert_near(attend(*inputs, mask)[0, 0, 2], inputs[2][0, 0].mean(0), 1e-6)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_what_they_reach_in_torch(operand, special, variant):
    inputs = [torch.randn(2, 2, 20, 8) for _ in range(3)]
    inputs[operand][1, 0, 7, 3] = special
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = results_and_gradients(attend, inputs, torch.float32)
    with routed(OP):
        ours = results_and_gradients(attend, inputs, torch.float32)
    for got, wanted in zip(ours, expected, strict=True):
        assert_identical(got.isfinite(), wanted.isfinite())


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_the_output_has_torchs_layout(dropout):
    q = torch.randn(2, 9, 3, 8).transpose(1, 2)
    expected = attend(q, q, q, dropout_p=dropout).stride()
    with routed(OP):
        assert attend(q, q, q, dropout_p=dropout).stride() == expected


def test_the_scores_are_never_stored():
    q = torch.randn(1, 2, 2048, 16, requires_grad=True)
    with routed(OP):
        gc.collect()
        stoker.reset_pool_peak()
        start = stoker.pool_stats().live_bytes
        attend(q, q, q, dropout_p=0.1).sum().backward()
    mask_bytes = 2 * 2048 * 2048 // 8
    assert stoker.pool_stats().peak_bytes - start < 10 * q.nbytes + mask_bytes


def test_unusual_calls_are_left_to_torch():
    q = torch.randn(2, 2, 6, 8)
    assert_same_specials(attend, [q, q, q, torch.randn(6, 6)])
    assert_same_specials(attend, [q[0], q[0], q[0]])
    assert_same_specials(attend, [q, q[:1], q[:1]])
    assert_same_specials(attend, [q[:, :, :0], q, q])


@pytest.mark.parametrize("shape", [(70, 150), (1, 3, 70, 150), (2, 3, 70, 150), (2, 1, 1, 150)])
def test_a_learned_bias(shape, variant):
    inputs = [torch.randn(2, 3, length, 20) for length in (70, 150, 150)]
    hidden = torch.arange(150) >= 140

    def function(q, k, v, bias):
        return attend(q, k, v, bias.masked_fill(hidden, -torch.inf))

    assert_matches_float64(function, [*inputs, torch.randn(shape)], OP, tolerance=5e-6)


@pytest.mark.parametrize("scale", [0, 1])
def test_second_derivatives_reach_a_learned_bias(scale):
    q, bias = torch.randn(1, 2, 9, 8), torch.randn(2, 9, 9) * scale

    def penalty(q, bias):
        slopes = torch.autograd.grad(
            attend(q, q, q, bias).sin().sum(), (q, bias), create_graph=True
        )
        return sum(slope.square().sum() for slope in slopes)

    assert_matches_float64(penalty, (q, bias), OP, tolerance=1e-5)


def test_only_the_bias_may_need_a_gradient_and_the_output_has_torchs_layout():
    q, bias = torch.randn(2, 9, 3, 8).transpose(1, 2), torch.randn(9, 9, requires_grad=True)
    expected = attend(q, q, q, bias)
    with routed(OP):
        ours = attend(q, q, q, bias)
    assert ours.stride() == expected.stride()
    assert_near(*(torch.autograd.grad(y.square().sum(), bias)[0] for y in (ours, expected)), 5e-6)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.2}])
def test_the_gradients_do_not_depend_on_the_number_of_threads(options, variant, set_threads):
    inputs, results = [torch.randn(1, heads, 300, 20) for heads in (4, 2, 2)], []
    for threads in (1, 2, 5, 16):
        set_threads(threads)
        torch.manual_seed(1)
        with routed(OP):
            function = partial(attend, enable_gqa=True, **options)
            results.append(results_and_gradients(function, inputs, torch.float32))
    assert_identical(results[1:], results[:1] * 3)


@pytest.mark.parametrize(
    ("samples", "heads", "key_heads", "length"),
    [(1, 32, 8, 512), (4, 15, 5, 131), (16, 12, 12, 64)],
)
def test_both_passes_fill_many_threads(samples, heads, key_heads, length):
    inputs = [torch.randn(samples, count, length, 32) for count in (heads, key_heads, key_heads)]
    function = partial(attend, enable_gqa=True, is_causal=True)
    with routed(OP):
        assert_fills_the_threads(
            lambda: results_and_gradients(function, inputs, torch.float32),
            "Attention",
            "AttentionBackward",
        )
