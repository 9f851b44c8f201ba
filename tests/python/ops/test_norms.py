import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_float64, assert_same_specials, routed, scrambled
from torch import nn


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def maybe(rng, *shape):
    return rng.choice([None, torch.randn(shape), torch.randn(shape)])


@pytest.mark.parametrize("seed", range(12))
def test_layer_norm_and_rms_norm(seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    row = rng.choice([(5,), (16,), (333,), (5000,), (7, 9)])
    x = scrambled(rng, *rng.choice([(), (3,), (41, 7)]), *row).add_(1)
    weight, bias = maybe(rng, *row), maybe(rng, *row)
    ops = "native_layer_norm", "native_layer_norm_backward"
    assert_matches_float64(lambda x, w, b: F.layer_norm(x, row, w, b), [x, weight, bias], *ops)
    assert_matches_float64(
        lambda x, w: F.rms_norm(x, row, w, 1e-5), [x.contiguous(), weight], "rms_norm"
    )


@pytest.mark.parametrize("seed", range(12))
def test_batch_norm_and_group_norm(seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    groups, width = rng.choice([(1, 8), (8, 1), (4, 6), (7, 5), (32, 10)])
    x = channels_last(torch.randn(rng.choice([2, 5]), groups * width, rng.choice([2, 19]), 23) + 1)
    weight, bias = maybe(rng, groups * width), maybe(rng, groups * width)
    assert_matches_float64(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [x, weight, bias],
        "native_batch_norm",
        "native_batch_norm_backward",
    )
    assert_matches_float64(
        lambda x, w, b: F.group_norm(x, groups, w, b),
        [x, weight, bias if weight is not None else None],
        "native_group_norm",
    )


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_tracks_torchs_running_statistics(momentum, variant):
    norm = nn.BatchNorm2d(19, momentum=momentum)
    plain = copy.deepcopy(norm).double()
    for _ in range(3):
        x = channels_last(torch.randn(3, 19, 11, 13) * 2 + 5)
        plain(x.double())
        with routed("native_batch_norm"):
            norm(x)
    torch.testing.assert_close(norm.state_dict(), plain.float().state_dict(), rtol=1e-6, atol=0)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms": lambda x: F.rms_norm(x.contiguous(), x.shape[-1:], eps=1e-5),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "group": lambda x: F.group_norm(x, 4),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_large_mean_costs_no_more_than_its_own_rounding(name, variant):
    x = channels_last(torch.randn(4, 16, 20, 40) + 1000)
    assert_matches_float64(NORMS[name], [x], tolerance=1000 * 2**-23)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_nan_and_infinity_behave_as_in_torch(name, special, variant):
    x = channels_last(torch.randn(2, 16, 3, 21))
    x[1, 5, 2, 20] = special
    assert_same_specials(NORMS[name], [x])


@pytest.mark.parametrize("name", NORMS)
def test_an_empty_batch(name):
    assert_matches_float64(NORMS[name], [torch.randn(0, 16, 3, 5)])
