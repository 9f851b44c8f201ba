"""Dropout draws torch's masks, and leaves its generator where torch would."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from partition import task_counts
from support import assert_identical, assert_near, routed, run_python, scrambled
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def beside_torch(function, *taken, **options):
    """What `function` returns with Stoker and without, from one state of the generator."""
    start = torch.get_rng_state()
    expected, end = function(), torch.get_rng_state()
    with routed(*taken, **options):
        torch.set_rng_state(start)
        ours = function()
    assert_identical(torch.get_rng_state(), end)
    return ours, expected


def both_passes(function, *leaves):
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output))]


def assert_all_near(ours, expected, tolerance):
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_layout_and_type_gets_torchs_bits(seed, variant):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 7, 16, 23]) for _ in range(rng.randint(1, 4))]
    stored = scrambled(rng, *(rng.choice([1, size, size, size]) for size in shape))
    x = stored.to(DTYPES[seed % 3]).expand(shape).requires_grad_()
    dropped = partial(F.dropout, p=rng.choice([0.1, 0.5, rng.random()]))
    torch.rand(rng.randrange(700))
    ours, expected = beside_torch(lambda: both_passes(dropped, x), "dropout")
    assert_identical(ours, expected)
    assert ours[0].stride() == expected[0].stride()


@pytest.mark.parametrize("drawn", [0, 1, 2, 622, 623, 624])
def test_a_mask_may_begin_and_end_anywhere_in_the_generators_state(drawn, variant):
    for size in (1, 31, 32, 311, 312, 313, 1247, 1248, 1249, 2496):
        torch.manual_seed(size)
        torch.rand(drawn)
        assert_identical(*beside_torch(partial(F.dropout, torch.ones(size)), "dropout"))


def test_a_spare_normal_number_stays_in_the_generator():
    def draws():
        return [torch.randn(1), F.dropout(torch.ones(400)), torch.randn(1)]

    assert_identical(*beside_torch(draws, "dropout"))


def test_all_53_bits_of_a_number_decide(variant):
    torch.manual_seed(3)
    numbers = torch.rand(35, dtype=torch.float64).tolist()
    for index, number in enumerate(numbers):
        for keep, is_kept in [(number, False), (number + 2**-53, True)]:
            torch.manual_seed(3)
            ours, expected = beside_torch(partial(F.dropout, torch.ones(35), 1 - keep), "dropout")
            assert_identical(ours, expected)
            assert (ours[index] != 0) == is_kept


@pytest.mark.parametrize("drop", [1e-30, 1e-9, 1e-3, 0.999, 1 - 2**-53])
def test_probabilities_next_to_0_and_1(drop):
    assert_identical(*beside_torch(partial(F.dropout, torch.ones(9999), drop), "dropout"))


@pytest.mark.parametrize(("threads", "size"), [(2, 30_001), (3, 3 * 19_968), (7, 1_500_001)])
def test_threads_skip_to_their_parts_of_one_mask(threads, size, variant, set_threads):
    set_threads(threads)
    dropped = partial(F.dropout, torch.ones(size), 0.1)
    torch.rand(threads)
    assert_identical(*beside_torch(dropped, "dropout"))
    with routed():
        assert task_counts(dropped, threads)["DrawMask"] == [threads]


def test_second_derivatives_follow_the_mask(variant):
    rng = random.Random(0)
    x, upstream = (scrambled(rng, 5, 9, 33).requires_grad_() for _ in range(2))

    def twice():
        (gradient,) = torch.autograd.grad(F.dropout(x, 0.2), x, upstream, create_graph=True)
        return gradient, torch.autograd.grad(gradient.sum(), upstream)[0]

    assert_identical(*beside_torch(twice, "dropout"))


@pytest.mark.parametrize("seed", range(12))
def test_attention_drops_what_torch_does(seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.choice([1, 2, 5]))
    samples, key_heads, group = (rng.randint(1, 3) for _ in range(3))
    queries, keys = rng.choice([4, 17, 64, 70, 131]), rng.choice([2, 31, 32, 97, 129, 300])
    q = scrambled(rng, samples, key_heads * group, queries, 12).requires_grad_()
    k, v = (scrambled(rng, samples, key_heads, keys, 12).requires_grad_() for _ in range(2))
    hiding = [
        {},
        {"is_causal": True},
        {"attn_mask": torch.arange(keys) >= torch.randint(keys - 1, (samples, 1, 1, 1))},
        {"attn_mask": scrambled(rng, samples, 1, queries, keys)},
    ][seed % 4]
    attend = partial(F.scaled_dot_product_attention, dropout_p=0.3, enable_gqa=True, **hiding)
    results = beside_torch(lambda: both_passes(attend, q, k, v), "scaled_dot_product_attention")
    assert_all_near(*results, 1e-5)


def test_attention_under_autocast():
    leaves = [torch.randn(2, 3, 70, 16, requires_grad=True) for _ in range(3)]

    @torch.autocast("cpu", torch.bfloat16)
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    results = beside_torch(lambda: both_passes(attend, *leaves), "scaled_dot_product_attention")
    assert_all_near(*results, 2e-2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [None, [5, 5, 5, 5, 5], [2, 5, 1, 4, 4]])
def test_between_recurrent_layers(kind, bidirectional, batch_first, lengths):
    model = kind(4, 9, 3, dropout=0.4, bidirectional=bidirectional, batch_first=batch_first)

    def run(x):
        if lengths is None:
            return model(x)[0]
        return model(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False))[0].data

    x = torch.randn(5, 5, 4, requires_grad=True)
    results = beside_torch(lambda: both_passes(run, x), kind.__name__.lower(), "dropout")
    assert_all_near(*results, 1e-5)


NOISES = {
    "dropout": nn.Dropout(),
    "in place": nn.Dropout(inplace=True),
    "channels": nn.Dropout2d(),
    "alpha": nn.AlphaDropout(),
    "rrelu": nn.RReLU(),
    "bernoulli": lambda y: y * torch.bernoulli(y.sigmoid().detach()),
    "like": lambda y: y * torch.empty_like(y).bernoulli_() + torch.randn_like(y),
    "tokens": lambda y: F.dropout(y.flatten(2).transpose(1, 2)),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_noise_after_a_convolution_follows_the_layout_that_torch_would_have(noise, layout):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.SiLU())
    x = torch.randn(3, 8, 9, 9).contiguous(memory_format=layout).requires_grad_()
    results = beside_torch(
        lambda: both_passes(lambda x: NOISES[noise](model(x)), x), channels_last=True
    )
    assert_all_near(*results, 2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_block_has_torchs_masks(reentrant):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.3, activation="gelu")
    x = torch.randn(9, 3, 16, requires_grad=True)

    def step():
        x.grad = None
        y = checkpoint(layer, checkpoint(layer, x, use_reentrant=reentrant), use_reentrant=False)
        y.backward(torch.randn(y.shape))
        return y, x.grad

    assert_all_near(*beside_torch(step, "dropout", "scaled_dot_product_attention"), 1e-5)


@pytest.mark.slow
def test_a_torch_that_draws_in_another_way_keeps_its_own_masks():
    result = run_python("""
        import warnings
        import numpy, torch, torch.nn.functional as F
        import stoker

        def from_one_seed(self, p=0.5, *, generator=None):
            seed = torch.randint(2**31, (), generator=generator).item()
            return self.copy_(torch.tensor(numpy.random.default_rng(seed).random(self.shape) < p))

        library = torch.library.Library("aten", "IMPL")
        library.impl("bernoulli_.float", from_one_seed, "CPU")

        def run():
            torch.manual_seed(0)
            x = F.dropout(torch.randn(1, 2, 8, 8))
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

        model = torch.nn.Linear(1, 1)
        config = stoker.AcceleratorConfig(verbose=False)
        optimizer = torch.optim.SGD(model.parameters())
        accelerator = stoker.Accelerator(model, optimizer, None, config, device="cpu")
        expected = run()
        warnings.simplefilter("error")
        with accelerator.scope():
            torch.testing.assert_close(run(), expected)
        for op in ("dropout", "scaled_dot_product_attention"):
            assert "in another way" in accelerator.report().ops[op].reason
    """)
    assert result.returncode == 0, result.stderr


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
        state = torch.get_rng_state()
        assert F.dropout(x, 0.5, training=False) is x
        assert F.dropout(x, 0.0) is x
        assert not F.dropout(x, 1.0).any()
        assert F.dropout(torch.ones(0, 3)).shape == (0, 3)
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            torch.dropout(x, 1.5, True)
    assert_identical(torch.get_rng_state(), state)
