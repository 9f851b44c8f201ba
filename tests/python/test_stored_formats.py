"""Files that earlier releases wrote must keep opening. A fixture is never written again."""

import pytest
import torch
from support import ROOT, Weights

import stoker

FIXTURES = ROOT / "tests/fixtures"


def test_state_dictionaries_of_version_1():
    """Saved after one update of 4096 zeros by gradients from 1 to 2, at half of a rate of 1."""
    saved = torch.load(FIXTURES / "state_v1.pt", weights_only=True)
    model = Weights(torch.zeros(4096))
    optimizer = stoker.FusedAdamW(model.parameters())
    parts = {
        "optimizer": optimizer,
        "schedule": stoker.get_scheduler("constant", optimizer),
        "ema": stoker.EMA(model),
        "swa": stoker.SWA(model, 0, 0.1),
        "loss_scale": stoker.DynamicLossScale(),
    }
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    assert parts["schedule"].get_last_lr() == [1]
    assert (parts["ema"].updates, parts["swa"].count, parts["loss_scale"].loss_scale) == (1, 1, 64)

    model.values[0].grad = torch.zeros(4096)
    optimizer.param_groups[0]["state_bits"] = 32
    optimizer.step()
    state, gradient = optimizer.state[model.values[0]], torch.linspace(1, 2, 4096)
    torch.testing.assert_close(state["exp_avg"], 0.09 * gradient, rtol=0.13, atol=0)
    torch.testing.assert_close(state["exp_avg_sq"], 0.001 * gradient**2, rtol=0.13, atol=0)
    parts["swa"].finalize()
    assert model.values[0].mean().item() == pytest.approx(-0.5)


def test_an_optimizer_config_of_version_1():
    config = stoker.OptimizerConfig.from_json(FIXTURES / "optimizer_v1.json")
    schedule = stoker.SchedulerConfig("cosine", 3e-4, 1e-5, 100, 1000)
    assert config == stoker.OptimizerConfig("adamw", {"betas": (0.9, 0.95)}, schedule)
