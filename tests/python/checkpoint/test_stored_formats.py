"""Files that earlier releases wrote must keep opening. A fixture is never written again."""

import shutil

import pytest
import torch
from runs import countdown, one_sample
from support import ROOT, Weights, accelerate, assert_identical
from torch.utils.data import DataLoader, TensorDataset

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


def small_run(run_dir, seed=0, warmup=True):
    """Seven shuffled batches an epoch, in windows of two."""
    torch.manual_seed(seed)
    # Weights ahead of the norm would magnify rounding, which differs between machines.
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)
    samples = TensorDataset(torch.arange(56.0).view(28, 2).sin())
    return stoker.Trainer(
        model,
        optimizer,
        DataLoader(samples, 4, shuffle=True),
        DataLoader(samples, 28),
        loss_fn=lambda output, _: (output - 1).abs().pow(3).mean(),
        scheduler=stoker.create_cosine_schedule(optimizer, 2, 12),
        ema=stoker.EMA(model, 0.5, warmup=warmup),
        config=stoker.AcceleratorConfig(dtype="fp32", grad_accum_steps=2, verbose=False),
        device="cpu",
        epochs=3,
        log_every=1,
        run_dir=run_dir,
    )


def test_a_run_directory_of_version_1(tmp_path):
    """Stopped by SIGTERM after three batches of its second epoch, and so within a window."""
    shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    history = (unbroken := small_run(None, warmup=False)).fit()
    resumed = small_run(tmp_path / "run", seed=1)
    torch.testing.assert_close(resumed.fit(), history, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        resumed.ema.state_dict(), unbroken.ema.state_dict(), rtol=1e-4, atol=1e-5
    )
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 12


def test_a_checkpoint_of_version_3():
    """Saved after one update of two zeros by gradients of 1 and 2, beside a frozen 0, 1, 2..."""
    model = Weights(torch.zeros(2**14), torch.zeros(2))
    ema = stoker.EMA(model)
    accelerate(model, ema=ema).load(FIXTURES / "frozen_v3")
    assert_identical([*model.values], [torch.arange(2.0**14), torch.tensor([-1.0, -2.0])])
    assert_identical(ema.state_dict()["averages"]["values.0"], torch.arange(2.0**14))
    assert not model.values[0].requires_grad


def test_a_checkpoint_of_version_4(tmp_path):
    """800 epochs, the first 260 each on a loader of its own, validated after 700 and 800."""
    shutil.copytree(FIXTURES / "history_v4", tmp_path / "checkpoints/update-00000800")
    history = countdown(tmp_path).run(1, one_sample(100))
    expected = {
        "train_loss": [-float(epoch) for epoch in range(800)],
        "val_loss": [torch.nan] * 699 + [-700.0] * 100 + [-800.0],
        "lr": [1.0] * 800,
    }
    torch.testing.assert_close(history, expected, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="other data"):
        countdown(tmp_path).run(1, one_sample(260))
