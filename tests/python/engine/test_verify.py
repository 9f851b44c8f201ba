import pytest
import torch
from support import accelerate, assert_identical, classify, labelled, small_mlp, snapshot
from torch import nn

import stoker


@pytest.mark.parametrize("window", [1, 3])
def test_a_model_with_dropout_agrees_and_is_left_alone(window, capsys):
    model, batches = small_mlp(dropout=0.5), labelled(2) + labelled(3, (5, 12))
    weights, random_state = snapshot(model), torch.get_rng_state()
    config = stoker.AcceleratorConfig(dtype="fp32", grad_accum_steps=window, max_grad_norm=0.1)
    result = stoker.verify(model, lambda p: torch.optim.AdamW(p, 0.01), batches, classify, config)

    assert result.ok
    assert result.max_error < 1e-6
    assert result.speedup == result.plain_seconds / result.stoker_seconds
    floor = 4 * 4 * sum(parameter.numel() for parameter in model.parameters())
    assert floor <= result.stoker_peak_bytes < 4 * floor
    assert floor <= result.plain_peak_bytes < 4 * floor
    assert "agrees with plain PyTorch" in capsys.readouterr().out
    assert_identical(snapshot(model), weights)
    assert_identical(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("split_batch", [False, True])
def test_dropout_is_off_only_where_the_masks_may_differ(split_batch):
    survivors = []

    def forward(model, batch):
        survivors.append(nn.functional.dropout(torch.ones(99)).count_nonzero())
        return classify(model, batch)

    config = stoker.AcceleratorConfig(split_batch=split_batch, verbose=False)
    assert stoker.verify(small_mlp(0.5), torch.optim.AdamW, labelled(1), forward, config).ok
    ours, plain = survivors[:2]
    assert ours == plain
    assert (ours == 99) == split_batch


def test_it_notices_a_different_gradient():
    factors = iter(range(1, 1000))

    def unrepeatable(model, batch):
        loss = classify(model, batch)
        return loss.detach() + (loss - loss.detach()) * next(factors)

    result = stoker.verify(small_mlp(), torch.optim.AdamW, labelled(2), unrepeatable)
    assert (result.ok, result.loss_error < 1e-6, result.gradient_error > 0.1) == (False, True, True)


def test_it_notices_a_different_update():
    rates = iter([0.1, 0.2, 0.1, 0.1])
    result = stoker.verify(
        small_mlp(), lambda p: torch.optim.SGD(p, next(rates)), labelled(2), classify
    )
    assert (result.ok, result.update_error > 1e-3) == (False, True)


@pytest.mark.filterwarnings("ignore:Stoker skipped")
def test_nan_is_not_agreement():
    result = stoker.verify(
        small_mlp(), torch.optim.AdamW, labelled(1), lambda m, b: classify(m, b) * torch.nan
    )
    assert (result.ok, result.max_error) == (False, torch.inf)


def test_no_batches_is_an_error():
    with pytest.raises(ValueError, match="at least one batch"):
        stoker.verify(small_mlp(), torch.optim.AdamW, [], classify)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(12, 512), nn.BatchNorm1d(512), nn.GELU(), nn.Linear(512, 12))


def verified(model, forward=classify, **options):
    config = stoker.AcceleratorConfig(dtype="fp32", verbose=False, **options)
    batches = labelled(1, (256, 12))
    return stoker.verify(model, lambda p: torch.optim.SGD(p, 0.1), batches, forward, config)


def test_it_recomputes_and_plans_as_the_run_would():
    model = nn.Sequential(*[Block() for _ in range(4)])
    result = verified(model, gradient_checkpointing=True)
    assert (result.ok, result.memory) == (True, "recomputation: 4 calls of blocks")
    result = verified(model, memory_budget="4MiB")
    accelerator = accelerate(model, memory_budget="4MiB")
    accelerator.step(labelled(1, (256, 12))[0], classify)
    assert accelerator.plan.recomputed_blocks > 0
    assert (result.ok, result.memory) == (True, f"memory budget: {accelerator.plan.reason}")


def test_it_notices_a_block_that_does_not_repeat_itself():
    class Unrepeatable(Block):
        def forward(self, x):
            return super().forward(x * (1 if torch._C._current_graph_task_id() < 0 else 2))

    model = nn.Sequential(Unrepeatable(), Unrepeatable())
    assert verified(model).ok
    assert not verified(model, gradient_checkpointing=True).ok


def test_it_notices_a_different_buffer():
    shifts = iter(range(1, 1000))

    def forward(model, batch):
        model[1].running_mean += next(shifts)
        return classify(model, batch)

    result = verified(Block(), forward)
    assert (result.ok, result.gradient_error < 1e-4, result.update_error > 0.1) == (
        False,
        True,
        True,
    )
