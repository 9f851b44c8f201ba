"""Attention in bf16 on each tile, against float64 on the same rounded inputs."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_near, routed, scrambled

import stoker

pytestmark = pytest.mark.usefixtures("tile")

OP = "scaled_dot_product_attention"
BF16 = torch.bfloat16
attend = F.scaled_dot_product_attention


def output_and_gradients(function, inputs, upstream, dtype=BF16):
    leaves = [tensor.to(BF16).to(dtype).detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(BF16).to(dtype))]


def assert_near_float64(function, inputs):
    """The output, the softmax, its gradient and each result are rounded once."""
    upstream = torch.randn(*inputs[0].shape[:3], inputs[2].shape[3])
    with routed(OP):
        ours = output_and_gradients(function, inputs, upstream)
    expected = output_and_gradients(function, inputs, upstream, torch.float64)
    for got, wanted in zip(ours, expected, strict=True):
        assert got.dtype == BF16
        assert_near(got, wanted, 2 * torch.finfo(BF16).eps, floor=1)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_layouts_and_masks(seed, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    key_heads, group = rng.randint(1, 2), rng.choice([1, 3])
    queries, keys = rng.choice([4, 17, 64, 65, 150]), rng.choice([2, 33, 128, 129, 300])
    key_size = rng.choice([3, 16, 40, 64, 130])
    inputs = [
        scrambled(rng, 1, key_heads * group, queries, key_size),
        scrambled(rng, 1, key_heads, keys, key_size),
        scrambled(rng, 1, key_heads, keys, rng.choice([key_size, 9])),
    ]
    distance = torch.arange(keys) - torch.arange(queries)[:, None] * keys // queries
    options = rng.choice(
        [
            {},
            {"is_causal": True},
            {"attn_mask": distance.abs() < 20},
            {"attn_mask": torch.rand(queries, keys) < 0.8},
        ]
    )
    assert_near_float64(partial(attend, enable_gqa=True, **options), inputs)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(("keys", "size"), [(1100, 64), (140, 512)])
def test_more_keys_than_a_thread_holds(keys, size, threads, set_threads):
    set_threads(threads)
    assert_near_float64(attend, [torch.randn(1, 2, n, size) for n in (66, keys, keys)])


def test_a_learned_bias():
    inputs = [*(torch.randn(2, 2, 70, 24) for _ in range(3)), torch.randn(1, 2, 70, 70)]
    assert_near_float64(attend, inputs)


def test_dropout_drops_what_it_does_in_fp32():
    inputs, upstream = [torch.randn(1, 2, 70, 24) for _ in range(3)], torch.randn(1, 2, 70, 24)
    results = []
    for dtype in (BF16, torch.float32):
        torch.manual_seed(1)
        with routed(OP):
            results.append(
                output_and_gradients(partial(attend, dropout_p=0.3), inputs, upstream, dtype)
            )
    for got, wanted in zip(*results, strict=True):
        assert_near(got, wanted, 2 * torch.finfo(BF16).eps)


def test_no_bit_depends_on_the_threads(set_threads):
    inputs, upstream = [torch.randn(1, 2, 150, 24) for _ in range(3)], torch.randn(1, 2, 150, 24)
    upstream[..., :20, :] = upstream[..., 101:, :] = 0
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        with routed(OP):
            results.append(output_and_gradients(partial(attend, is_causal=True), inputs, upstream))
    assert_identical(results[1:], results[:1] * 2)
    assert not results[0][1][..., 101:, :].any()


def test_a_nan_in_one_head_reaches_no_other():
    inputs, upstream = [torch.randn(1, 2, n, 24) for n in (37, 45, 45)], torch.randn(1, 2, 37, 24)
    with routed(OP):
        clean = output_and_gradients(attend, inputs, upstream)
        for tensor in inputs:
            tensor[0, 0] = torch.nan
        ours = output_and_gradients(attend, inputs, upstream)
    assert_identical([result[0, 1] for result in ours], [result[0, 1] for result in clean])
    assert all(result[0, 0].isnan().all() for result in ours)


def test_the_tile_multiplies_and_nothing_is_widened():
    inputs, upstream = (
        [torch.randn(1, 2, 70, 24).to(BF16) for _ in range(3)],
        torch.randn(1, 2, 70, 24).to(BF16),
    )
    with routed(OP):
        output_and_gradients(attend, inputs, upstream)
        with torch.profiler.profile() as profile:
            ours = output_and_gradients(attend, inputs, upstream)
        stoker.pin_cpu_variant("portable")
        by_fma = output_and_gradients(attend, inputs, upstream)
    assert "aten::_to_copy" not in {event.name for event in profile.events()}
    assert all((got - other).abs().max() > 0 for got, other in zip(ours, by_fma, strict=True))


def test_hooks_may_hand_saved_tensors_back_in_fp32():
    inputs, upstream = [torch.randn(1, 2, 20, 24) for _ in range(3)], torch.randn(1, 2, 20, 24)
    with routed(OP):
        expected = output_and_gradients(attend, inputs, upstream)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.float):
            assert_identical(output_and_gradients(attend, inputs, upstream), expected)
