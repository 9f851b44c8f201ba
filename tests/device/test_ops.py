"""The ops that Stoker takes on a GPU."""

import random
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from devices import CAPABILITY, DEVICE, accelerate, driver, no_waiting, only_stand_in
from support import assert_near
from torch import nn

import stoker

has_fp8 = pytest.mark.skipif(CAPABILITY < (8, 9), reason="this GPU has no FP8")


@contextmanager
def routed(op, *, taken=True, **options):
    layer = nn.Linear(1, 1)
    accelerator = accelerate(layer, torch.optim.SGD(layer.parameters()), **options)
    with accelerator.scope():
        yield
    use = accelerator.report().ops[op]
    assert (use.taken > 0, use.declined > 0) == (taken, not taken), use


def loss_and_gradient(logits, targets, upstream, weight=None, **options):
    logits = logits.detach().requires_grad_()
    loss = F.cross_entropy(logits, targets, weight, **options)
    (loss * (upstream if loss.dim() else upstream[0])).sum().backward()
    return loss.detach().cpu(), logits.grad.cpu()


@pytest.mark.parametrize("seed", range(24))
def test_cross_entropy_equals_float64(seed):
    choose = random.Random(seed)
    rows, classes = choose.randint(2, 9), choose.choice([1025, 1026, 2047, 4096, 50_257])
    dtype, tolerance = [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)][
        seed % 3
    ]
    logits, upstream = (torch.randn(rows, classes) * 5).to(dtype), torch.rand(rows) + 0.5
    targets = torch.randint(classes, (rows,))
    targets[0], targets[1] = choose.choice([-100, 0, 7]), classes - 1
    weight = torch.rand(classes) + 0.1 if choose.random() < 0.5 else None
    options = {
        "reduction": choose.choice(["mean", "sum", "none"]),
        "label_smoothing": choose.choice([0.0, 0.2]),
        "ignore_index": 7 if targets[0] == 7 else -100,
    }
    wide = None if weight is None else weight.double()
    expected = loss_and_gradient(logits.double(), targets, upstream, wide, **options)
    moved = [
        each if each is None else each.to(DEVICE) for each in (logits, targets, upstream, weight)
    ]
    with routed("cross_entropy_loss"):
        ours = loss_and_gradient(*moved, **options)
    assert ours[0].dtype == dtype
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, tolerance)


def test_cross_entropy_has_torchs_special_values():
    logits, upstream = torch.randn(4, 2000), torch.ones(4)
    logits[0, 5:], logits[1, 3], logits[2, 9] = -torch.inf, torch.nan, torch.inf
    for targets, reduction in ((torch.arange(4), "none"), (torch.full((4,), -100), "mean")):
        expected = loss_and_gradient(logits, targets, upstream, reduction=reduction)
        with routed("cross_entropy_loss"):
            moved = [each.to(DEVICE) for each in (logits, targets, upstream)]
            ours = loss_and_gradient(*moved, reduction=reduction)
        torch.testing.assert_close(ours, expected, equal_nan=True)


def test_cross_entropy_does_not_wait_and_is_fp32_under_autocast():
    logits = torch.randn(4, 2000, dtype=torch.float16).to(DEVICE).requires_grad_()
    targets = torch.arange(4).to(DEVICE)
    with routed("cross_entropy_loss", dtype="fp16"):
        F.cross_entropy(logits, targets)
        with no_waiting():
            loss = F.cross_entropy(logits, targets)
            loss.backward()
    assert loss.dtype == torch.float32


def test_cross_entropy_can_be_differentiated_twice():
    def curvature(logits, targets):
        (slope,) = torch.autograd.grad(F.cross_entropy(logits, targets), logits, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), logits)[0].cpu()

    logits, targets = torch.randn(3, 1500), torch.arange(3)
    with routed("cross_entropy_loss"):
        ours = curvature(logits.to(DEVICE).requires_grad_(), targets.to(DEVICE))
    assert_near(ours, curvature(logits.double().requires_grad_(), targets), 1e-4)


def test_logits_may_change_after_their_loss_and_a_graph_may_be_kept():
    values, targets = torch.randn(3, 1500), torch.arange(3)
    expected = loss_and_gradient(values.double(), targets, torch.tensor([2.0]))[1]
    leaf = values.to(DEVICE).requires_grad_()
    with routed("cross_entropy_loss"):
        loss = F.cross_entropy(logits := leaf * 1, targets.to(DEVICE))
        logits.detach().zero_()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_near(leaf.grad.cpu(), expected, 1e-5)


@pytest.mark.parametrize("format", ["nf4", "q8_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (33, 257)])
def test_quantised_weights_are_read_as_on_the_cpu(shape, dtype, format):
    packed = stoker._C.quantize(torch.randn(shape), format)
    moved = stoker._C.Quantized(format, packed.codes.to(DEVICE), packed.scales.to(DEVICE), shape)
    assert torch.equal(moved.dequantize(dtype).cpu(), packed.dequantize(dtype))


@pytest.mark.parametrize("kernels", ["right", pytest.param("not built", marks=only_stand_in)])
def test_quantised_layers_do_not_make_the_host_wait(kernels):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 9)).requires_grad_(False)
    stoker.quant.quantize_frozen(model, "nf4")
    leaf = torch.randn(4, 64, requires_grad=True)
    (expected,) = torch.autograd.grad(model(leaf).square().sum(), leaf)
    model, leaf = model.to(DEVICE), leaf.detach().to(DEVICE).requires_grad_()
    with driver(kernels=kernels):
        model(leaf)
        with no_waiting():
            model(leaf).square().sum().backward()
    assert_near(leaf.grad.cpu(), expected, 1e-5)


@only_stand_in
def test_a_target_out_of_range_is_an_error():
    """On a real GPU it is an assertion, which ends the process's use of that GPU."""
    logits, targets = torch.randn(2, 2000).to(DEVICE), torch.tensor([1, 2000]).to(DEVICE)
    with pytest.raises(RuntimeError, match="out of range"), routed("cross_entropy_loss"):
        F.cross_entropy(logits, targets)


@only_stand_in
def test_a_cross_entropy_that_fails_its_check_is_left_to_torch():
    logits, targets = torch.randn(2, 2000), torch.arange(2)
    with (
        driver(kernels="wrong"),
        pytest.warns(UserWarning, match="CUDA cross-entropy kernel disagrees"),
        routed("cross_entropy_loss", taken=False),
    ):
        ours = F.cross_entropy(logits.to(DEVICE), targets.to(DEVICE))
    assert_near(ours.cpu(), F.cross_entropy(logits, targets), 1e-6)


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.abs().max()
    return (tensor * scale).to(dtype).double() / scale


@has_fp8
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [((32,), 64, 48), ((3, 7), 19, 5)])
def test_an_fp8_layer_is_a_product_of_rounded_operands(rows, inputs, outputs):
    x, w, b = torch.randn(*rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    upstream = torch.randn(*rows, outputs)
    leaves = [each.to(DEVICE).requires_grad_() for each in (x, w, b)]
    moved = upstream.to(DEVICE)
    with routed("linear", taken=False, dtype="f8_e4m3"), no_waiting():
        y = F.linear(*leaves).mul_(1)
        y.backward(moved)
    x8, w8 = rounded(x, torch.float8_e4m3fn), rounded(w, torch.float8_e4m3fn)
    g8 = rounded(upstream, torch.float8_e5m2)
    expected = x8 @ w8.T + b, g8 @ w8, g8.flatten(0, -2).T @ x8.flatten(0, -2)
    ours = y.detach(), leaves[0].grad, leaves[1].grad
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got.cpu(), wanted, 2e-3)  # Tensor cores sum FP8 with fewer digits than fp32.
    assert_near(leaves[2].grad.cpu(), upstream.flatten(0, -2).sum(0), 1e-5)


@has_fp8
def test_an_infinite_operand_reaches_an_fp8_layers_output():
    x, w = torch.ones(16, 16), torch.ones(16, 16).to(DEVICE).requires_grad_()
    x[3, 3] = torch.inf
    with routed("linear", taken=False, dtype="f8_e4m3"):
        output = F.linear(x.to(DEVICE), w)
    assert not output[3].isfinite().any()
