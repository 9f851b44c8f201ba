import gc
import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_identical,
    assert_matches_float64,
    assert_same_specials,
    routed,
    scrambled,
)

import stoker

OP = "cross_entropy_loss"


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_options(seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    rows, classes = rng.choice([2, 7, 130]), rng.choice([2, 5, 16, 33, 1000, 50_257])
    targets = torch.randint(classes, (rows,))
    ignored = rng.choice([-100, 0])
    targets[0], targets[-1] = ignored, 1
    weights = torch.rand(classes) + 0.5 if rng.random() < 0.5 else None
    options = {
        "ignore_index": ignored,
        "reduction": rng.choice(["mean", "sum", "none"]),
        "label_smoothing": rng.choice([0.0, 0.0, 0.1]),
    }

    def loss(logits):
        return F.cross_entropy(
            logits, targets, weights if weights is None else weights.to(logits), **options
        )

    logits = scrambled(rng, rows, classes).mul_(3).add_(rng.choice([0, 1000]))
    assert_matches_float64(loss, [logits], OP)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_behave_as_in_torch(special, variant):
    logits, targets = torch.randn(5, 37), torch.tensor([0, 1, 2, 3, -100])
    logits[0, 0] = logits[1, 36] = logits[2, :] = logits[4, 4] = special
    assert_same_specials(lambda x: F.cross_entropy(x, targets, reduction="none"), [logits], OP)


def test_unusual_calls_are_left_to_torch():
    logits = torch.randn(3, 4)
    assert_matches_float64(lambda x, p: F.cross_entropy(x, p.softmax(1)), [logits, -logits])
    assert_matches_float64(F.cross_entropy, [torch.randn(2, 3, 4), torch.ones(2, 4).long()])
    with routed():
        assert F.cross_entropy(logits, torch.full((3,), -100)).isnan()
        assert F.cross_entropy(logits[:0], torch.zeros(0).long()).isnan()
        with pytest.raises(IndexError, match="Target 4 is out of bounds"):
            F.cross_entropy(logits, torch.tensor([0, 4, 1]))


def test_the_gradient_reuses_the_memory_of_logits_that_nobody_holds():
    x, weight = torch.randn(256, 8), torch.randn(8, 4096, requires_grad=True)
    with routed(OP):
        gc.collect()
        stoker.reset_pool_peak()
        start = stoker.pool_stats().live_bytes
        F.cross_entropy((x @ weight).view(256, -1), torch.arange(256)).backward()
    assert stoker.pool_stats().peak_bytes - start < 1.1 * 256 * 4096 * 4


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: t.detach()[1:], lambda t: t.detach().numpy()]
)
def test_logits_that_the_user_holds_are_not_overwritten(hold):
    with routed(OP):
        logits = torch.randn(4, 9, requires_grad=True) * 2
        held = hold(logits)
        before = torch.as_tensor(held).clone()
        loss = F.cross_entropy(logits, torch.arange(4))
        del logits
        loss.backward()
    assert_identical(torch.as_tensor(held), before)


def test_the_logits_may_be_changed_after_the_loss_as_in_torch():
    def loss(x):
        logits = x * 2
        result = F.cross_entropy(logits, torch.arange(4))
        logits.detach().zero_()
        return result

    assert_matches_float64(loss, [torch.randn(4, 9)], OP)


def test_a_retained_graph_gives_the_same_gradient_twice():
    x = torch.randn(4, 9, requires_grad=True)
    with routed(OP):
        loss = F.cross_entropy(x * 2, torch.arange(4))
    assert_identical(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
