import gc
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_near, results_and_gradients, routed, scrambled

import stoker
from stoker import linear_cross_entropy


def two_steps(x, weight, targets, bias=None, **options):
    loss = F.cross_entropy(F.linear(x, weight, bias).flatten(0, -2), targets.flatten(), **options)
    return loss.view(targets.shape) if loss.dim() else loss


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_equals_linear_and_then_cross_entropy(seed, dtype, variant):
    rng = random.Random(seed)
    rows, classes = rng.choice([((5,), 7), ((3, 50), 1001), ((290,), 33_001)])
    targets = torch.randint(classes, rows)
    targets[torch.rand(rows) < rng.choice([0, 0.2])] = -100
    bias = rng.choice([None, torch.randn(classes)])
    inputs = [scrambled(rng, *rows, 9), scrambled(rng, classes, 9).div_(3), targets, bias]
    options = {
        "reduction": rng.choice(["mean", "sum", "none"]),
        "label_smoothing": rng.choice([0, 0.1]),
    }
    ours = results_and_gradients(lambda *t: linear_cross_entropy(*t, **options), inputs, dtype)
    expected = results_and_gradients(lambda *t: two_steps(*t, **options), inputs, torch.float64)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 5e-6)


def test_it_never_holds_all_the_logits():
    x, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(32_768, 8, requires_grad=True)
    with routed():
        gc.collect()
        stoker.reset_pool_peak()
        start = stoker.pool_stats().live_bytes
        linear_cross_entropy(x, weight, torch.arange(2048)).backward()
    assert stoker.pool_stats().peak_bytes - start < 0.1 * 2048 * 32_768 * 4


def test_second_derivatives_a_retained_graph_and_a_frozen_weight():
    x, weight, targets = torch.randn(4, 3).double(), torch.randn(5, 3).double(), torch.arange(4)
    leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, w: linear_cross_entropy(x, w, targets), leaves)
    loss = 3 * linear_cross_entropy(leaves[0], weight, targets)
    first = torch.autograd.grad(loss, leaves[0], retain_graph=True)
    assert_identical(torch.autograd.grad(loss, leaves[0]), first)


def test_with_every_target_ignored_the_mean_is_nan_as_in_torch():
    x, weight = torch.randn(4, 3, requires_grad=True), torch.randn(5, 3)
    loss = linear_cross_entropy(x, weight, torch.full((4,), -100))
    loss.backward()
    assert loss.isnan()
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.tensor([0, 5])}, IndexError, "target 5 is out of range for 5 classes"),
        ({"target": torch.zeros(3).long()}, ValueError, "one class for each row"),
        ({"target": torch.zeros(2)}, TypeError, "int64"),
        ({"weight": torch.zeros(3, 5)}, ValueError, "classes x features"),
        ({"bias": torch.zeros(3)}, ValueError, "each of 5 classes"),
        ({"reduction": "average"}, ValueError, "one of 'mean', 'sum', 'none'"),
        ({"label_smoothing": 2}, ValueError, "from 0 to 1"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    good = {
        "input": torch.zeros(2, 3),
        "weight": torch.zeros(5, 3),
        "target": torch.zeros(2).long(),
    }
    with pytest.raises(error, match=message):
        linear_cross_entropy(**good | changes)
