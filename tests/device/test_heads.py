"""A head's loss without its logits, on a GPU."""

import random

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, accelerate, assert_close, driver, on_cpu, only_stand_in, waits
from language import Language, in_float64, own_loss, padded, sgd
from support import assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

CLASSES = 20_000


@pytest.fixture(autouse=True, scope="module")
def _checked():
    """The kernel's check waits, once in a process."""
    with scope():
        F.linear(torch.ones(64, 8, device=DEVICE), torch.ones(CLASSES, 8, device=DEVICE))


def scope():
    layer = nn.Linear(1, 1)
    return accelerate(layer, torch.optim.SGD(layer.parameters())).scope()


def problem(length=16):
    targets = torch.randint(CLASSES, (4, length))
    targets[torch.rand(4, length) < 0.3] = -100
    tensors = [torch.randn(4, length, 8), torch.randn(CLASSES, 8) / 3, torch.randn(CLASSES)]
    return tensors, targets


def loss_and_logits(leaves, targets, **options):
    logits = F.linear(*leaves)
    shifted = logits[:, :-1].to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(shifted.transpose(1, 2), targets[:, 1:], **options).sum(), logits


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]
)
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1}])
def test_the_loss_matches_float64_and_the_host_waits_once(options, dtype, tolerance, frozen):
    tensors, targets = problem()
    wanted = [True, not frozen, not frozen]
    exact = [each.double().requires_grad_(w) for each, w in zip(tensors, wanted, strict=True)]
    ours = [each.to(DEVICE).requires_grad_(w) for each, w in zip(tensors, wanted, strict=True)]
    weights = torch.rand(CLASSES) + 0.5
    expected, expected_logits = loss_and_logits(exact, targets, weight=weights.double(), **options)
    (64 * expected).backward()

    targets, weights = targets.to(DEVICE), weights.to(DEVICE)
    with scope(), waits() as seen:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            loss, logits = loss_and_logits(ours, targets, weight=weights, **options)
        (64 * loss).backward()
    assert len(seen) == 1
    assert stoker._C.is_deferred(logits)
    assert_near(loss.detach().cpu(), expected.detach(), tolerance)
    for got, leaf in zip(ours, exact, strict=True):
        if leaf.requires_grad:
            assert_near(got.grad.cpu(), leaf.grad, tolerance)

    ours[1].detach().zero_()
    assert logits.dtype == dtype
    assert_near(logits.detach().cpu(), expected_logits.detach(), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_takes_64_mib_beyond_the_gradients(dtype):
    tensors, targets = problem(length=400)
    leaves = [each.to(DEVICE).requires_grad_() for each in tensors]
    targets = targets.to(DEVICE)
    with scope():
        start = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            loss, _ = loss_and_logits(leaves, targets)
        loss.backward()
    assert torch.accelerator.max_memory_allocated() - start < 64 << 20


def test_a_hook_on_the_logits_gets_their_gradient():
    tensors, targets = problem()
    found = []
    for device in (torch.device("cpu"), DEVICE):
        leaves = [each.to(device, copy=True).requires_grad_() for each in tensors]
        with scope():
            loss, logits = loss_and_logits(leaves, targets.to(device))
        logits.retain_grad()
        loss.backward()
        found.append([logits.grad.cpu(), *(leaf.grad.cpu() for leaf in leaves)])
    for expected, ours in zip(*found, strict=True):
        assert_near(ours, expected, 5e-6)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_any_share_of_ignored_rows(seed):
    choose = random.Random(seed)
    rows, features = choose.choice([1, 7, 130, 700]), choose.choice([1, 8, 19])
    classes = choose.choice([1, 5, 1024, 1031, 30_001])
    tensors = [torch.randn(rows, features), torch.randn(classes, features), torch.randn(classes)]
    targets = torch.randint(classes, (rows,))
    targets[torch.rand(rows) < choose.choice([0, 0.5, 0.99, 1])] = -100
    options = {
        "reduction": choose.choice(["sum", "none"]),
        "label_smoothing": choose.choice([0, 0.1]),
    }
    wanted, upstream = [choose.random() < 0.7 for _ in range(2)] + [True], torch.rand(rows) + 0.5

    def results(loss_of, leaves, targets, upstream):
        leaves = [each.requires_grad_(wants) for each, wants in zip(leaves, wanted, strict=True)]
        loss = loss_of(*leaves, targets)
        (loss * upstream[: loss.numel()]).sum().backward()
        return [loss.detach().cpu(), *(leaf.grad.cpu() for leaf in leaves if leaf.requires_grad)]

    expected = results(
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b), t, **options),
        *([each.double() for each in tensors], targets, upstream),
    )
    ours = results(
        lambda x, w, b, t: stoker.linear_cross_entropy(x, w, t, b, **options),
        *([each.to(DEVICE) for each in tensors], targets.to(DEVICE), upstream.to(DEVICE)),
    )
    for got, exact in zip(ours, expected, strict=True):
        assert_near(got, exact, 1e-5, floor=1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_16_bit_chunks_add_up_for_an_odd_vocabulary(dtype, tolerance):
    tensors, targets = [torch.randn(700, 8), torch.randn(30_001, 8) / 3], 30_000 - torch.arange(700)
    exact = [each.double().requires_grad_() for each in tensors]
    F.cross_entropy(F.linear(*exact), targets, reduction="sum").backward()
    ours = [each.to(DEVICE).requires_grad_() for each in tensors]
    with torch.autocast(DEVICE.type, dtype):
        loss = stoker.linear_cross_entropy(*ours, targets.to(DEVICE), reduction="sum")
    loss.backward()
    for got, leaf in zip(ours, exact, strict=True):
        assert_near(got.grad.cpu(), leaf.grad, tolerance)


@pytest.mark.parametrize("window", [1, 2])
def test_a_step_skips_ignored_rows_and_waits_once_for_them_and_for_its_count(window):
    model, batches = Language(), padded([40, 57, 33, 40])
    expected = in_float64(model, batches, window)
    accelerator = accelerate(model, sgd(model), max_grad_norm=0, grad_accum_steps=window)
    for batch in batches[:2]:
        accelerator.step(batch, own_loss)
    with waits() as seen:
        for batch in batches[2:]:
            accelerator.step({name: each.pin_memory() for name, each in batch.items()}, own_loss)
    assert len(seen) == 2
    assert_close(on_cpu(model), expected)
    ignored = sum((batch["labels"][:, 1:] < 0).sum().item() for batch in batches)
    assert accelerator.report().work["ignored_logits"] == 3 * ignored * model.head.weight.numel()


@pytest.mark.parametrize("recomputes", [False, True])
def test_of_several_losses_in_a_pass_only_the_first_waits(recomputes):
    def loss_of(leaves, targets):
        return loss_and_logits(leaves, targets)[0]

    tensors, targets = problem()
    found = []
    for device in (torch.device("cpu"), DEVICE):
        leaves = [each.to(device, copy=True).requires_grad_() for each in tensors]
        parts = [targets.to(device), targets.roll(1).to(device), targets.flip(1).to(device)]
        run = checkpoint if recomputes else lambda function, *given, **_: function(*given)
        with scope(), waits() as seen:
            sum(
                run(loss_of, leaves, part, use_reentrant=False, preserve_rng_state=False)
                for part in parts
            ).backward()
        found.append([leaf.grad.cpu() for leaf in leaves])
    assert recomputes or len(seen) == 1
    for expected, ours in zip(*found, strict=True):
        assert_near(ours, expected, 5e-6)


def test_logits_that_outlive_an_update_keep_their_values_and_move_no_weight():
    model, (batch,) = Language().to(DEVICE), padded([40])
    expected = model.logits(batch["ids"].to(DEVICE)).detach()
    address, accelerator = model.head.weight.data_ptr(), accelerate(model, sgd(model))

    def forward(model, batch):
        logits = model.logits(batch["ids"])
        return {"loss": F.cross_entropy(logits.mT, batch["labels"]), "logits": logits}

    accelerator.step(batch, forward)
    assert stoker._C.is_deferred(accelerator.last_output["logits"])
    assert model.head.weight.data_ptr() == address
    assert_close(accelerator.last_output["logits"], expected)


@only_stand_in
def test_a_loss_that_fails_its_check_leaves_the_head_to_torch():
    tensors, targets = problem()
    with driver(kernels="wrong"), pytest.warns(UserWarning, match="disagrees"), scope():
        loss, logits = loss_and_logits([each.to(DEVICE) for each in tensors], targets.to(DEVICE))
    assert not stoker._C.is_deferred(logits)
    assert_near(loss.cpu(), loss_and_logits(tensors, targets)[0], 5e-6)
