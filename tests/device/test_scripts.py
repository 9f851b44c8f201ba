"""`enable()` and `attach` on a GPU, against the same script without them."""

import pytest
import torch
from budgets import MIB, tall, texts
from devices import DEVICE, IS_STAND_IN, assert_close, no_waiting, on_cpu, only_stand_in
from hosts import HOSTS
from language import Language, padded
from support import Weights, assert_identical, assert_near
from torch import nn, optim

import stoker

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore:Checkpoint directory .* is not empty"
)


def moved(batches):
    return [{name: each.to(DEVICE) for name, each in batch.items()} for batch in batches]


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.RMSprop])
def test_a_loop_gets_the_kernels_and_its_own_results(kind):
    def trained():
        model, norms = Language().to(DEVICE), []
        optimizer = kind(model.parameters(), 1e-2, **({} if kind is optim.SGD else {"eps": 1e-4}))
        for batch in moved(padded([40, 57, 33])):
            model(**batch).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
        return on_cpu(model), norms

    expected = trained()
    with stoker.enable() as enabled:
        assert_close(trained(), expected)
    report = enabled.report()
    assert [report.features[name] for name in ("gpu kernels", "optimizer", "clipping")] == [
        "CUDA",
        "fused",
        "fused",
    ]
    assert report.work["ignored_logits"] > 0


@pytest.mark.parametrize("value", [1e-3, 3.0, 1e30, torch.inf, torch.nan])
def test_clipping_has_torchs_values_and_does_not_wait(value):
    sizes = [1, 0, 40_001, *range(3, 130)]
    models = [Weights(*map(torch.zeros, sizes)).to(DEVICE) for _ in range(2)]
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        theirs.grad = (torch.rand(theirs.shape) * value).to(DEVICE)
        ours.grad = theirs.grad.clone()
    expected = nn.utils.clip_grad_norm_(models[1].parameters(), 1.0)
    with stoker.enable():
        nn.utils.get_total_norm([expected])  # The kernel's check.
        with no_waiting():
            norm = nn.utils.clip_grad_norm_(models[0].parameters(), 1.0)
        if not expected.isfinite():
            with pytest.raises(RuntimeError, match="non-finite"):
                nn.utils.get_total_norm([norm], error_if_nonfinite=True)
    gradients = [[weight.grad for weight in model.parameters()] for model in models]
    torch.testing.assert_close((norm, gradients[0]), (expected, gradients[1]), equal_nan=True)


def test_torchs_own_fused_step_is_left_alone():
    model = Weights(torch.ones(3)).to(DEVICE)
    model.values[0].grad = torch.ones(3, device=DEVICE)
    with stoker.enable() as enabled:
        optim.SGD(model.parameters(), 0.5, fused=True).step()
    assert model.values[0].tolist() == [0.5] * 3
    assert "one pass already" in enabled.report().features["optimizer"]


@only_stand_in
def test_the_host_does_not_wait_while_a_script_captures_its_step():
    model, (batch,) = Language().to(DEVICE), moved(padded([40]))
    optimizer = optim.SGD(model.parameters(), 0.1)
    with stoker.enable():
        for captures in (False, True):
            torch.ops.stand_in.set_capturing(captures)
            try:
                assert stoker._C.is_deferred(model.logits(batch["ids"])) != captures
                model(**batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            finally:
                torch.ops.stand_in.set_capturing(False)


def peak_of(work):
    tracker = stoker.MemoryTracker()
    tracker.start()
    before = tracker.stop()["peak_mb"]
    tracker.start()
    return work(), (tracker.stop()["peak_mb"] - before) * MIB


@pytest.mark.parametrize("host", HOSTS)
def test_an_attached_trainer_keeps_a_budget(host, tmp_path):
    batches = texts(4, 16 if IS_STAND_IN else 256)

    def trained(**budget):
        trainer = HOSTS[host](tall(dropout=0.0), batches, tmp_path)
        if budget:
            stoker.attach(trainer.own, **budget)
        trainer.train()
        return on_cpu(trainer.model), budget and trainer.own.stoker.report()

    trained(memory_budget="100%")  # cuBLAS takes its workspaces.
    (expected, _), plain_peak = peak_of(trained)
    (weights, report), peak = peak_of(lambda: trained(memory_budget=int(plain_peak / 2)))
    assert peak <= plain_peak / 2
    assert "cheapest plan" in report.features["memory budget"]
    for name, weight in weights.items():
        assert_near(weight, expected[name], 1e-4, floor=1)
    with pytest.raises(ValueError, match="the smallest that would do"):
        trained(memory_budget="1MiB")


@pytest.fixture
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.usefixtures("_deterministic")
def test_an_attached_trainer_resumes_bit_for_bit_or_says_what_that_needs(host, tmp_path):
    def trained(folder, checkpoint=None):
        trainer = HOSTS[host](tall(depth=1), texts(4, 4, 8), tmp_path / folder)
        stoker.attach(trainer.own)
        trainer.train(checkpoint)
        return trainer

    unbroken = trained("unbroken")
    resumed = trained("resumed", unbroken.checkpoint(2))
    assert_identical(on_cpu(resumed.model), on_cpu(unbroken.model))
    torch.use_deterministic_algorithms(False)
    with pytest.warns(UserWarning, match="To resume bit for bit, train with"):
        trained("unbroken", unbroken.checkpoint(2))
