"""A trace that is taken inside the scope computes what the model does, for other inputs too."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_identical, assert_near, routed
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace  # No longer public in torch 2.16, which still has the tracer.
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stoker
from stoker.quant import quantize_frozen

pytestmark = pytest.mark.filterwarnings(
    "ignore:Mismatch dtype between input and weight",
    "ignore::torch.jit.TracerWarning",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
)


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(16, 32, 3, padding=1),
            nn.BatchNorm2d(32, track_running_stats=False),
            nn.SiLU(),
            nn.Conv2d(32, 32, 3, padding="same", groups=32),
            nn.GroupNorm(4, 32),
            nn.Conv2d(32, 32, 1),
            nn.Flatten(2),
        )
        self.rows = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 16), nn.GELU(), nn.RMSNorm(16))
        self.head = nn.Linear(16, 5)

    def forward(self, images, targets):
        rows = self.rows(self.images(images))[:, None]
        mixed = F.scaled_dot_product_attention(rows, rows, rows, is_causal=True)
        features = ((mixed @ mixed.mT).softmax(-1) @ mixed).mean((1, 2))
        head = self.head
        fused = stoker.linear_cross_entropy(features, head.weight, targets, head.bias)
        return features + F.cross_entropy(head(features), targets) + fused


TRACERS = {
    "jit.trace": lambda model, inputs: trace(model, inputs, check_trace=False),
    "make_fx": lambda model, inputs: make_fx(model)(*inputs),
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
}


def example(ignored):
    targets = torch.randint(5, (6,))
    targets[ignored] = -100
    return torch.randn(6, 16, 8, 8), targets


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-5), ("bf16", 5e-2)])
@pytest.mark.parametrize("tracer", TRACERS)
def test_every_kernel(tracer, dtype, tolerance):
    model, inputs = EveryKernel(), example(ignored=[1, 4])
    with routed(dtype=dtype):
        traced = TRACERS[tracer](model, example(ignored=[]))
    with routed(dtype=dtype):  # Not every tracer records autocast's casts.
        ours = traced(*inputs)
    assert_near(ours, model(*inputs), tolerance)


@pytest.mark.parametrize("tracer", TRACERS)
def test_dropout_stays_random_and_an_activation_may_be_the_example(tracer):
    tail = nn.Sequential(nn.ReLU(), nn.Dropout(0.5))
    with routed():
        traced = TRACERS[tracer](tail, (nn.Conv2d(3, 8, 3)(torch.randn(2, 3, 8, 8)).detach(),))
    first, second = (traced(torch.ones(2, 8, 6, 6)) for _ in range(2))
    assert first.unique().tolist() == [0, 2]
    assert not torch.equal(first, second)


@pytest.mark.parametrize("format", ["q8_0", "nf4"])
def test_a_quantised_layer_is_recorded_or_refused(format):
    model = quantize_frozen(nn.Sequential(nn.Linear(64, 64)).requires_grad_(False), format)
    first, second = torch.randn(2, 5, 64)
    assert_near(make_fx(model)(first)(second), model(second), 2e-6)
    with pytest.raises(RuntimeError, match="call dequantize_frozen"):
        TRACERS["jit.trace"](model, (first,))


DROPS = {
    "dropout": lambda x: F.dropout(x).square(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}


def gradient_under_modes(block, forward, backward):
    def mode(is_on):
        return FlopCounterMode(display=False) if is_on else contextlib.nullcontext()

    torch.manual_seed(0)
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    with routed(), mode(forward):
        loss = block(x).sum()
    with mode(backward):
        loss.backward()
    return x.grad


@pytest.mark.parametrize("name", DROPS)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("watched", [True, False])
def test_a_mode_never_changes_the_masks_of_a_checkpoint(name, reentrant, watched):
    def block(x):
        return checkpoint(DROPS[name], x, use_reentrant=reentrant)

    expected = gradient_under_modes(DROPS[name], watched, watched)
    assert_identical(gradient_under_modes(block, watched, watched), expected)
    if reentrant:
        assert_near(gradient_under_modes(block, watched, not watched), expected, 1e-5)
    else:  # The two passes would save different tensors.
        with pytest.raises(CheckpointError):
            gradient_under_modes(block, watched, not watched)
