"""A budget covers validation and inference."""

import pytest
import torch
import torch.nn.functional as F
from budgets import MIB
from support import accelerate
from torch import nn

import stoker

BUDGET = 4 * MIB


def language_model():
    return nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1000))


def loss_of(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def fitted(long, **options):
    model = language_model()
    trainer = stoker.Trainer(
        model,
        torch.optim.AdamW(model.parameters()),
        [torch.randint(1000, (2, 32))],
        [long],
        loss_fn=loss_of,
        device="cpu",
        config=stoker.AcceleratorConfig(
            dtype="fp32", verbose=False, memory_budget=BUDGET, **options
        ),
    )
    trainer.fit()
    return trainer


@pytest.mark.parametrize("split_batch", [False, True])
def test_a_longer_batch_is_validated_and_inferred_within_the_budget(split_batch):
    long = torch.randint(1000, (11, 128))
    trainer = fitted(long, split_batch=split_batch)
    assert ("evaluations that did not fit" in trainer.report()) != split_batch
    before = stoker.pool_stats().live_bytes
    stoker.reset_pool_peak()
    loss, (outputs,) = trainer.validate()["val_loss"], trainer.inference([long])
    assert stoker.pool_stats().peak_bytes - before < BUDGET < outputs.nbytes
    with torch.no_grad():
        expected = trainer.model(long)
    torch.testing.assert_close(outputs, expected)
    assert loss == pytest.approx(loss_of(expected, long).item(), rel=1e-5)


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_an_evaluation_that_is_run_again_counts_and_draws_once(budget):
    model, tally, ids = language_model(), nn.Module(), torch.randint(1000, (11, 128))
    tally.rows = []

    def forward(model, ids):
        tally.rows.append(len(ids))
        return {"noise": torch.rand(3), "loss": loss_of(model(ids), ids)}

    torch.manual_seed(1)
    expected = forward(model, ids)
    torch.manual_seed(1)
    output = accelerate(model, memory_budget=budget).evaluate(ids, forward)
    torch.testing.assert_close(output, expected)
    assert not output["loss"].requires_grad
    assert tally.rows == [11, 11]
