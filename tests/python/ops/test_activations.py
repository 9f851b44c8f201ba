import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_matches_float64,
    assert_same_specials,
    results_and_gradients,
    routed,
    scrambled,
)

FUNCTIONS = {
    "gelu": (F.gelu, "gelu", "gelu_backward"),
    "gelu tanh": (partial(F.gelu, approximate="tanh"), "gelu", "gelu_backward"),
    "silu": (F.silu, "silu", "silu_backward"),
    "softmax": (partial(F.softmax, dim=-1), "_softmax", "_softmax_backward_data"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("seed", range(5))
def test_random_shapes_strides_and_threads(name, seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    function, *ops = FUNCTIONS[name]
    x = scrambled(rng, rng.randint(1, 9), rng.randint(1, 30), rng.choice([3, 16, 49, 3001]))
    assert_matches_float64(function, [x.mul_(2)], *ops)


@pytest.mark.parametrize("name", ["gelu", "gelu tanh", "silu"])
def test_each_value_is_right_to_fp32_rounding_over_the_whole_range(name, variant):
    function, *ops = FUNCTIONS[name]
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([-1e6, -100, 1e-30, 100, 1e6])])
    with routed(*ops):
        ours = results_and_gradients(function, [x], torch.float32)
    for got, wanted in zip(ours, results_and_gradients(function, [x], torch.float64), strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1.3e-6, atol=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_infinity_and_empty_inputs(name, variant):
    function, *ops = FUNCTIONS[name]
    x = torch.randn(5, 32)
    x[0, 0], x[1, 31], x[2, 3], x[3] = torch.nan, torch.inf, -torch.inf, -torch.inf
    with routed(*ops):
        ours = results_and_gradients(function, [x], torch.float32)
    # In float64, as fp32 GELU goes to oneDNN, which differs from torch's own at infinity.
    expected = [tensor.float() for tensor in results_and_gradients(function, [x], torch.float64)]
    torch.testing.assert_close(ours, expected, equal_nan=True)
    assert_same_specials(function, [torch.randn(0, 4)])
