"""Norms, activations and gates whose results stay unwritten until someone reads them."""

import contextlib
import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from partition import occupancy, task_counts
from support import assert_identical, assert_matches_float64, assert_near, routed
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

KINDS = nn.ReLU, nn.ReLU6, nn.Hardtanh, partial(nn.LeakyReLU, 0.2), nn.Hardswish, nn.SiLU
ACTIVATIONS = [partial(kind, inplace=inplace) for kind in KINDS for inplace in (False, True)]
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda make: str(make()))


class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.mix(x.mean((2, 3), keepdim=True)).sigmoid()


def network(activation, norm=nn.BatchNorm2d, width=24, kernel=3, stride=1):
    """Each norm's output goes to another kind of layer."""
    layers = []
    for convolution in (
        nn.Conv2d(3, width, 3, padding=1, bias=False),
        nn.Conv2d(width, width, 1, bias=False),
        nn.Conv2d(width, width, kernel, stride, kernel // 2, groups=width, bias=False),
    ):
        layers += [convolution, norm(width), activation()]
        nn.init.normal_(layers[-2].weight, 2, 0.5)
        nn.init.normal_(layers[-2].bias)
    return nn.Sequential(*layers, Gate(width), nn.AdaptiveAvgPool2d(1))


def images():
    return torch.randn(4, 3, 15, 19)


def trained(model, x, run=lambda model, x: model(x)):
    """The output, all gradients and the running statistics, of a copy of the model."""
    model, x = copy.deepcopy(model).to(x.dtype), x.clone().requires_grad_()
    output = run(model, x)
    loss = (output * torch.arange(output.numel()).view_as(output).cos()).sum()
    return [output.detach(), *torch.autograd.grad(loss, [x, *model.parameters()]), *model.buffers()]


def assert_trains_as_float64(model, x, *taken, run=lambda model, x: model(x)):
    expected = trained(model, x.double(), run)
    with routed(*taken):
        ours = trained(model, x, run)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 2e-5)


@every_activation
def test_each_activation_matches_float64(activation, variant):
    assert_trains_as_float64(network(activation), images(), "norm_activation", "channel_gate")


@pytest.mark.parametrize("seed", range(8))
def test_any_width_and_filter_matches_float64(seed, variant, set_threads):
    rng = random.Random(seed)
    set_threads(rng.randint(1, 5))
    norm = partial(nn.GroupNorm, 4) if seed % 4 == 0 else nn.BatchNorm2d
    shape = rng.choice([12, 16, 40, 268]), rng.choice([3, 5, 7, 9]), rng.choice([1, 2, 3])
    assert_trains_as_float64(network(nn.SiLU, norm, *shape), images(), "convolution")


def reading(read):
    def run(model, x):
        for layer in model:
            x = layer(x)
            read(x)
        return x

    return run


def with_hooks_on_saved_tensors(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
        return model(x)


READERS = {
    "a sum": reading(torch.sum),
    "a view": reading(lambda y: y.view(-1)),
    "its data": reading(lambda y: y.data),
    "its gradient": reading(
        lambda y: y.register_hook(lambda gradient: gradient.abs().max() and None)
    ),
    "retain_grad": reading(torch.Tensor.retain_grad),
    "saved-tensor hooks": with_hooks_on_saved_tensors,
}


@every_activation
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_reading_an_activation_changes_no_bit(activation, dtype):
    model, x = network(activation), images()
    with routed("norm_activation", dtype=dtype):
        expected = trained(model, x)
        for name, run in READERS.items():
            torch.testing.assert_close(trained(model, x, run), expected, rtol=0, atol=0, msg=name)


@pytest.mark.parametrize("seed", range(4))
def test_nor_does_it_in_16_bits_at_any_width(seed, variant):
    rng = random.Random(seed)
    shape = (12, 40, 72, 268)[seed], rng.choice([3, 5, 9]), rng.choice([1, 2])
    model, x = network(rng.choice(KINDS), nn.BatchNorm2d, *shape), images()
    with routed("norm_activation", "convolution", dtype=("bf16", "fp16")[seed % 2]):
        assert_identical(trained(model, x), trained(model, x, with_hooks_on_saved_tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_relu_passes_no_gradient_where_its_input_rounds_to_zero(dtype):
    least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU())
    model[1].weight.data.zero_()
    model[1].bias.data = least * torch.tensor([-1, 0, 0.25, 0.5, 0.51, 0.75, 1, 2])
    with routed("norm_activation", dtype=dtype):
        model(images()).sum().backward()
    assert (model[1].bias.grad != 0).tolist() == [False] * 4 + [True] * 4


def test_a_checkpoint_may_read_in_only_one_of_its_passes():
    model, x = network(nn.Hardswish, partial(nn.BatchNorm2d, track_running_stats=False)), images()

    def checkpointed(model, x):
        runs = iter([READERS["a view"], reading(id)])
        return checkpoint(lambda x: next(runs)(model, x), x, use_reentrant=False)

    with routed():
        assert_identical(trained(model, x, checkpointed), trained(model, x))


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_number_of_threads_changes_no_bit(threads, dtype, set_threads):
    model, x, results = network(nn.Hardswish, stride=2), torch.randn(8, 3, 30, 30), []
    for count in (1, threads):
        set_threads(count)
        with routed(dtype=dtype):
            results.append(trained(model, x))
    assert_identical(*results)


def used_twice(model, x):
    y = model[:2](x)
    return model[2:](y) * y.square().mean()


def with_gradient_at_the_norm(model, x):
    y = model[:2](x)
    output = model[2:](y)
    (gradient,) = torch.autograd.grad(output.square().sum(), y, retain_graph=True)
    return output * gradient.abs().sum()


def with_penalty(model, x):
    output = model(x)
    (gradient,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
    return output * gradient.square().sum()


def with_changed_gradient(model, x):
    y = model[:2](x)
    y.register_hook(lambda gradient: gradient.flip(0))
    return model[2:](y)


def with_write_through_data(model, x):
    y = model[:2](x)
    z = model[2](y)
    for tensor in (y, z):
        tensor.data[:2] = 0
    return model[3:](z)


def with_input_changed_after_the_norm(model, x):
    with torch.no_grad():
        features = model[0](x)
        y = model[1](features)
        features.zero_()
    return model(x) * model[2:](y).detach()


def with_a_mode_in_backward(model, x):
    output = model(x)
    with FlopCounterMode(display=False):
        (gradient,) = torch.autograd.grad(output.square().sum(), x, retain_graph=True)
    return output * gradient.abs().sum()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish, nn.SiLU])
@pytest.mark.parametrize(
    "run",
    [
        used_twice,
        with_gradient_at_the_norm,
        with_penalty,
        with_changed_gradient,
        with_write_through_data,
        with_input_changed_after_the_norm,
        with_a_mode_in_backward,
    ],
)
def test_other_uses_give_torchs_result(run, activation):
    assert_trains_as_float64(network(activation), images(), "norm_activation", run=run)


def test_batched_gradients():
    model, x, vectors = (
        network(nn.Hardswish),
        images().requires_grad_(),
        torch.randn(2, 4, 24, 1, 1),
    )
    gradients = []
    for scope in (contextlib.nullcontext(), routed("norm_activation")):
        with scope:
            gradients += torch.autograd.grad(model(x), x, vectors, is_grads_batched=True)
    assert_near(gradients[1], gradients[0], 1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_pass_that_goes_on_without_gradients(mode):
    model, x = network(partial(nn.ReLU, inplace=True)), images()
    with routed("norm_activation"):
        features = model[0](x)
        with mode():
            ours = model[1:](features)
    assert_near(ours, model.double()(x.double()), 2e-5)


@every_activation
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_the_output_and_the_gradients(activation, special):
    model, x = network(activation), images()
    x[1, 2, 3, 4] = special
    expected = trained(model, x.double())
    with routed("norm_activation"):
        ours = trained(model, x)
    assert_identical([each.isfinite() for each in ours], [each.isfinite() for each in expected])
    output, _, first_weight, *_ = ours
    assert output.isnan().all()
    assert not first_weight.isfinite().all()


def test_statistics_keep_their_digits_when_the_first_pixels_stand_out(variant):
    x = torch.randn(2, 16, 40, 40).contiguous(memory_format=torch.channels_last)
    x[0, :, 0, :4] += 300
    assert_matches_float64(
        partial(F.batch_norm, running_mean=None, running_var=None, training=True), [x]
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_activations_beside_narrow_layers_are_never_written_and_fill_many_threads(dtype, variant):
    model, x = network(nn.Hardswish, width=32), torch.randn(32, 3, 32, 32)
    with routed(dtype=dtype):
        counts = task_counts(lambda: model(x).sum().backward())
    assert len(counts["ChannelAffine"]) == 1  # The gate's input.
    assert len(counts["ChannelMoments"]) == 2  # The first layer's sums, and their merging.
    assert len(counts["ChannelGradientSums"]) == 2  # The same for the gate's input.
    assert "ChannelGradient" not in counts
    passes = {
        "Streamed": 4,
        "Depthwise": 2,
        "ChannelMoments": 1,
        "ChannelGradientSums": 1,
        "ChannelAffine": 1,
        "ChannelGate": 2,
    }
    for (
        kernel,
        loops,
    ) in passes.items():  # Their other loops merge a few sums or pack a few weights.
        assert sum(occupancy(tasks) >= 0.75 for tasks in counts[kernel]) == loops, counts
