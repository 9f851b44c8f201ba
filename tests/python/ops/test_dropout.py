import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, routed, scrambled

import stoker

SIGMAS = 5  # Of each statistic. Seeds are fixed, so the tests cannot flake.


def kept(shape, drop):
    with routed("dropout"):
        return F.dropout(torch.ones(shape), drop) != 0


def assert_standard_normal(score):
    assert abs(score) < SIGMAS


@pytest.mark.parametrize("drop", [1e-4, 0.1, 0.25, 0.5, 0.9])
def test_the_rate_is_right_overall_and_at_every_position_of_a_vector(drop):
    mask = kept((8192, 512), drop).double()
    spread = math.sqrt(drop * (1 - drop))
    assert_standard_normal((mask.mean() - (1 - drop)) / spread * math.sqrt(mask.numel()))
    chi_square = ((mask.mean(0) - (1 - drop)) / spread).square().sum() * len(mask)
    assert_standard_normal((chi_square - 512) / math.sqrt(2 * 512 * (1 + 1 / (2 * drop * 8192))))


def test_elements_are_independent_within_a_mask_and_between_masks():
    first, second = ((kept(2**21, 0.3).double() - 0.7) / math.sqrt(0.21) for _ in range(2))
    pairs = [(first, first.roll(lag)) for lag in (1, 2, 16, 31, 32, 33, 256, 512, 16384)]
    for a, b in [*pairs, (first, second), (first, second.roll(32))]:
        assert_standard_normal((a * b).mean() * math.sqrt(len(a)))


def test_all_patterns_of_eight_elements_are_equally_likely():
    patterns = (kept((2**18, 8), 0.5).long() << torch.arange(8)).sum(1)
    chi_square = ((patterns.bincount(minlength=256) - 1024).square() / 1024).sum()
    assert_standard_normal((chi_square - 255) / math.sqrt(2 * 255))


def test_a_seed_gives_one_mask_on_every_variant_and_number_of_threads(set_threads):
    masks = []
    for threads, variant in zip((1, 2, 5), stoker.cpu_variants() * 3, strict=False):
        set_threads(threads)
        stoker.pin_cpu_variant(variant)
        torch.manual_seed(7)
        masks.append(kept(100_003, 0.1))
    stoker.pin_cpu_variant(None)
    assert_identical(masks[1:], masks[:1] * 2)


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_follow_one_mask_in_any_layout(seed, variant):
    rng = random.Random(seed)
    shape = [rng.randint(1, 40) for _ in range(3)]
    x, upstream = scrambled(rng, *shape).requires_grad_(), scrambled(rng, *shape).requires_grad_()
    with routed("dropout"):
        y = F.dropout(x, 0.2)
    factor = (y != 0) * 1.25
    assert_identical(y, x * factor)
    assert_identical(torch.autograd.grad(y, x, upstream, retain_graph=True)[0], upstream * factor)
    (gradient,) = torch.autograd.grad(y, x, upstream, create_graph=True)
    assert_identical(torch.autograd.grad(gradient.sum(), upstream)[0], factor)


def test_a_dropped_nan_or_infinity_is_nan_as_in_torch(variant):
    with routed("dropout"):
        assert F.dropout(torch.full((99,), torch.nan)).isnan().all()
        torch.manual_seed(1)
        is_kept = F.dropout(torch.ones(99)) != 0
        torch.manual_seed(1)
        ours = F.dropout(torch.full((99,), torch.inf))
    assert 0 < is_kept.sum() < 99
    assert_identical([ours.isposinf(), ours.isnan()], [is_kept, ~is_kept])


def test_the_edges_behave_as_in_torch():
    x = torch.randn(5)
    with routed():
        assert F.dropout(x, 0.5, training=False) is x
        assert F.dropout(x, 0.0) is x
        assert not F.dropout(x, 1.0).any()
        assert F.dropout(torch.ones(0, 3)).shape == (0, 3)
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            torch.dropout(x, 1.5, True)
