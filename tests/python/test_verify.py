import pytest
import torch
from support import assert_identical, classify, labelled, small_mlp, snapshot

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
