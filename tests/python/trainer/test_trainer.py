"""The Trainer's loop, against plain PyTorch."""

import copy
import math
import os
import pty
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from runs import Crash, checkpoint_names, curve, make_trainer, quiet, samples, seed_everything
from safetensors.torch import load_file
from support import assert_identical, classify, labelled, small_mlp, snapshot
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import stoker


def accuracy(output, batch):
    return {"accuracy": (output.argmax(1) == batch[1]).double().mean()}


def cross_entropy(output, batch):
    return F.cross_entropy(output, batch[1])


def test_fit_is_a_plain_loop_with_metrics_weighted_by_count():
    plain = small_mlp()
    model = copy.deepcopy(plain)
    train, (inputs, labels) = DataLoader(samples(), 8, shuffle=True), samples(11).tensors
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-2)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    expected = {"train_loss": [], "val_loss": [], "val_accuracy": [], "lr": []}
    seed_everything()
    for _ in range(3):
        total = 0
        for batch in train:
            optimizer.zero_grad()
            (loss := classify(plain, batch)).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            optimizer.step()
            total += loss.item() * len(batch[1])
        expected["train_loss"].append(total / 37)
        expected["val_loss"].append(classify(plain, (inputs, labels)).item())
        expected["val_accuracy"].append(
            accuracy(plain(inputs), (inputs, labels))["accuracy"].item()
        )
        expected["lr"].append(scheduler.get_last_lr()[0])
        scheduler.step()

    history = make_trainer(
        model=model,
        forward_fn=None,
        loss_fn=cross_entropy,
        metric_fn=accuracy,
        schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
        config=quiet(scheduler_interval="epoch"),
        epochs=3,
    ).fit()
    torch.testing.assert_close(history, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_validation_leaves_no_trace_and_uses_the_ema():
    def noisy(model, batch):
        modes.append((model.training, torch.is_grad_enabled()))
        return classify(model, batch) + 0 * torch.rand(())

    modes = []
    (alone := make_trainer(forward_fn=noisy, val_loader=None, epochs=2, averaged=True)).fit()
    trainer = make_trainer(forward_fn=noisy, epochs=2, val_every=3, averaged=True)
    history = trainer.fit()
    assert_identical(snapshot(trainer.model), snapshot(alone.model))
    assert set(modes) == {(True, True), (False, False)}
    with trainer.ema.average_parameters():
        expected = classify(trainer.model.eval(), samples(11).tensors).item()
    assert history["val_loss"][-1] == pytest.approx(expected, rel=1e-5)
    assert alone.history["val_loss"] == []


def test_logs_validation_and_saves_count_updates(tmp_path):
    trainer = make_trainer(
        train_loader=labelled(1, (2, 12)) * 1000,
        config=quiet(grad_accum_steps=8),
        run_dir=tmp_path,
        max_updates=200,
        log_every=100,
        val_every=100,
        save_every=100,
    )
    trainer.fit()
    for name in ("loss", "val_loss"):
        assert [step for step, _ in curve(tmp_path, name)] == [100, 200]
    assert checkpoint_names(tmp_path) == ["update-00000100", "update-00000200"]


def test_whichever_limit_comes_first_ends_the_run():
    def ended(**limits):
        history = (trainer := make_trainer(**limits)).fit()
        return trainer.updates, trainer.epoch, len(history["train_loss"]), len(history["val_loss"])

    assert ended() == (5, 1, 1, 1)
    assert ended(max_updates=12) == (12, 2, 3, 3)
    assert ended(max_updates=10) == (10, 2, 2, 2)
    assert ended(max_updates=12, epochs=1) == (5, 1, 1, 1)
    assert ended(epochs=0) == (0, 0, 0, 0)


def scripted(losses):
    class Scripted(stoker.Trainer):
        def test_step(self, batch):
            return {"loss": losses[self.epoch]}

        def on_epoch_end(self, metrics):
            self.seen[self.epoch] = snapshot(self.model)

    Scripted.seen = {}
    return Scripted


@pytest.mark.parametrize("where", ["memory", "run_dir", "best.pt", "best.safetensors"])
def test_the_best_weights_outlast_worse_and_nan_epochs(where, tmp_path):
    place = {"memory": {}, "run_dir": {"run_dir": tmp_path, "keep_last": 1}}.get(
        where, {"checkpoint_path": tmp_path / "new" / where}
    )
    trainer = make_trainer(scripted([3, 1, 2, math.nan, 1]), epochs=5, **place)
    trainer.fit()
    assert trainer.best == (1, 2, 10)
    assert_identical(snapshot(trainer.model), trainer.seen[5])
    trainer.load_best()
    assert_identical(snapshot(trainer.model), trainer.seen[2])
    if "." in where:
        path = place["checkpoint_path"]
        saved = torch.load(path, weights_only=True) if where == "best.pt" else load_file(path)
        assert_identical(saved, dict(trainer.model.state_dict()))


@pytest.mark.parametrize("with_run_dir", [False, True])
def test_the_best_weights_are_the_emas(with_run_dir, tmp_path):
    trainer = make_trainer(averaged=True, run_dir=tmp_path if with_run_dir else None)
    trainer.fit()
    trainer.load_best()
    assert_identical(dict(trainer.model.state_dict()), trainer.ema.state_dict()["averages"])


def test_the_best_weights_are_those_before_any_hook():
    trainer = make_trainer()
    trainer.on_epoch_end = lambda _: trainer.model[0].weight.data.zero_()
    trainer.fit()
    trainer.load_best()
    assert trainer.validate()["val_loss"] == trainer.best.value


def test_patience_survives_a_resume(tmp_path):
    cls = scripted([9, 8, 7, 6, 5, 4, 3, 3.5, 3.2, 3, 1, 1])
    make_trainer(cls, epochs=8, early_stopping_patience=3, run_dir=tmp_path).fit()
    for _ in range(2):
        trainer = make_trainer(cls, epochs=12, early_stopping_patience=3, run_dir=tmp_path)
        assert len(trainer.fit()["val_loss"]) == 10
        assert trainer.stopped_early
        assert trainer.best.epoch == 7
    with pytest.warns(UserWarning, match="has stopped early"):
        trainer.fit()


def test_mode_min_delta_and_a_plateau_scheduler():
    trainer = make_trainer(
        scripted([1, 2, 2.05, 2.08, 9]),
        schedule=lambda optimizer: lr_scheduler.ReduceLROnPlateau(
            optimizer, "max", 0.5, patience=0, threshold=0.1
        ),
        epochs=5,
        mode="max",
        min_delta=0.1,
        early_stopping_patience=2,
    )
    assert trainer.fit()["lr"] == [0.01, 0.01, 0.01, 0.005]
    assert trainer.best.value == 2


def test_without_validation_the_training_loss_is_monitored():
    history = (trainer := make_trainer(val_loader=None, epochs=3)).fit()
    assert trainer.best.value == min(history["train_loss"])


def test_swa_holds_its_rate_and_is_installed_with_fresh_statistics():
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 5))
    trainer = make_trainer(
        scripted([0] * 5),
        model=model,
        swa=stoker.SWA(model, 2, 0.003),
        schedule=lambda optimizer: stoker.create_cosine_schedule(optimizer, 0, 25),
        epochs=5,
    )
    assert trainer.fit()["lr"][3:] == [0.003, 0.003]
    mean = sum(trainer.seen[epoch][-2] for epoch in (3, 4, 5)) / 3
    torch.testing.assert_close(model[1].weight, mean)
    torch.testing.assert_close(model[0].running_mean, samples().tensors[0].mean(0))


def test_run_calls_a_subclasss_hooks():
    class Mine(stoker.Trainer):
        def train_step(self, batch):
            return {"loss": classify(self.model, batch), "size": len(batch[1])}

        def run_batch(self, batch, **kwargs):
            keywords.append(kwargs)
            return super().run_batch(batch, **kwargs)

        def logging(self, step_dict):
            steps.append(step_dict)

    keywords, steps = [], []
    trainer = make_trainer(Mine, train_loader=None, val_loader=None, forward_fn=None)
    history = trainer.run(2, loader := DataLoader(samples(), 8), [samples(3).tensors], heat=0.5)
    assert keywords == [{"heat": 0.5}] * 10
    assert [step["size"] for step in steps] == [8, 8, 8, 8, 5] * 2
    assert not steps[0]["loss"].requires_grad
    assert history["val_size"] == [3, 3]
    assert len(trainer.run(1, loader)["train_loss"]) == 3
    assert [output["size"] for output in trainer.inference(loader)] == [8, 8, 8, 8, 5]


def test_a_model_that_returns_its_loss_needs_no_functions():
    from transformers import GPT2Config, GPT2LMHeadModel

    class Pair(nn.Linear):
        def forward(self, inputs, labels):
            return F.cross_entropy(super().forward(inputs), labels)

    class Whole(nn.Linear):
        def forward(self, batch):
            return F.cross_entropy(super().forward(batch[0]), batch[1])

    config = GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    ids = torch.randint(20, (4, 8))
    tokens = [{"input_ids": ids, "labels": ids}] * 3
    for model, loader, loss_of in [
        (GPT2LMHeadModel(config).eval(), tokens, lambda model, batch: model(**batch).loss),
        (Pair(12, 5), labelled(3), lambda model, batch: model(*batch)),
        (Whole(12, 5), labelled(3), lambda model, batch: model(batch)),
    ]:
        history = make_trainer(
            model=model, train_loader=loader, val_loader=loader, forward_fn=None, epochs=3
        ).fit()
        assert history["val_loss"][-1] < history["val_loss"][0]
        assert model.training
        model.eval()
        losses = [loss_of(model, batch).item() for batch in loader]
        assert history["val_loss"][-1] == pytest.approx(sum(losses) / 3, rel=1e-5)


def test_inference_gives_each_batchs_output_in_evaluation_mode():
    trainer = make_trainer(forward_fn=None, loss_fn=cross_entropy, config=quiet(dtype="bf16"))
    outputs = torch.cat(trainer.inference(DataLoader(samples(), 8)))
    assert trainer.model.training
    torch.testing.assert_close(
        outputs, trainer.model.eval()(samples().tensors[0]), rtol=0, atol=0.02
    )


def test_a_hook_can_log_and_stop_and_frozen_layers_stay_frozen(tmp_path):
    trainer = make_trainer(run_dir=tmp_path, epochs=9)
    trainer.model[2].eval()
    trainer.logging = lambda _: trainer.updates == 7 and (trainer.log({"step": 2}), trainer.stop())
    trainer.fit()
    assert trainer.updates == 7
    assert curve(tmp_path, "step_") == [(7, 2)]
    assert not trainer.model[2].training


def test_a_longer_fit_goes_on_from_memory():
    (whole := make_trainer(max_updates=14)).fit()
    trainer = make_trainer(max_updates=7)
    trainer.fit()
    trainer.max_updates = 14
    assert trainer.fit() == whole.history
    assert_identical(snapshot(trainer.model), snapshot(whole.model))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epochs": -1}, ValueError, "epochs must be"),
        ({"epochs": "3"}, TypeError, "epochs must be an integer"),
        ({"keep_last": 0}, ValueError, "keep_last must be"),
        ({"mode": "lowest"}, ValueError, "mode must be one of"),
        ({"save_every": 5}, ValueError, "set run_dir"),
        ({"run_dir": ""}, ValueError, "run_dir must be a path"),
        ({"run_dir": __file__}, NotADirectoryError, "test_trainer"),
        ({"checkpoint_path": f"{__file__}/best.pt"}, NotADirectoryError, "test_trainer"),
        ({"monitor": "accuracy"}, ValueError, "did you mean 'val_accuracy'"),
        ({"monitor": "val_los"}, ValueError, "did you mean 'val_loss'"),
        ({"monitor": "val_accuracy", "val_loader": None}, ValueError, "pass a val_loader"),
        ({"train_loader": None}, ValueError, "no train_loader"),
        ({"train_loader": 3}, TypeError, "must be iterable"),
        ({"train_loader": []}, ValueError, "no batches in epoch 1"),
        ({"train_loader": iter(labelled(2)), "epochs": 2}, ValueError, "epoch 2.*used up"),
        ({"val_loader": []}, ValueError, "validation gave no values"),
        ({"forward_fn": lambda model, batch: model(batch[0])}, ValueError, "must be a scalar"),
        ({"metric_fn": lambda output, batch: 1}, TypeError, "metric_fn must return a dict"),
        ({"metric_fn": lambda output, batch: {"hits": batch[1]}}, TypeError, "'hits' must be one"),
        ({"loss_fn": "mse"}, TypeError, "loss_fn must be a function"),
        ({"swa": stoker.SWA(small_mlp(), 0, 0.1)}, ValueError, "SWA was built on another model"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        make_trainer(**options).fit()


def test_keywords_that_nothing_takes_are_refused():
    with pytest.raises(TypeError, match=r"nothing takes \['heat'\]"):
        make_trainer().run(1, labelled(1), heat=1)


def test_an_error_in_validation_saves_the_epoch(tmp_path):
    def fail(output, batch):
        raise Crash

    with pytest.raises(Crash):
        make_trainer(run_dir=tmp_path, metric_fn=fail).fit()
    trainer = make_trainer(
        run_dir=tmp_path,
        forward_fn=lambda model, batch: 1 / 0 if model.training else classify(model, batch),
    )
    assert trainer.fit() == make_trainer().fit()


def test_a_warning_comes_when_it_happens_and_not_when_fit_ends(tmp_path):
    trainer = make_trainer(checkpoint_path=tmp_path / "best.pt", epochs=3)
    trainer.on_fit_start = (tmp_path / "best.pt").mkdir
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.on_fit_end = lambda: counts.append(len(caught))
        counts = []
        with pytest.raises(IsADirectoryError):
            trainer.fit()
    assert counts[0] > 0
    assert "could not save the best weights" in str(caught[0].message)


SHOWN = """
import sys, time
sys.path[:0] = {paths!r}
from runs import *
trainer = make_trainer(epochs=2, config=quiet(verbose=True))
trainer.logging = lambda _: time.sleep(0.07)
trainer.fit()
"""


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(capsys):
    make_trainer(epochs=2, config=quiet(verbose=True)).fit()
    plain = capsys.readouterr().out
    assert "epoch 2/2, update 10  train_loss" in plain
    assert "samples/s" in plain
    assert not {"\r", "\x1b"} & set(plain)
    make_trainer().fit()
    assert not capsys.readouterr().out

    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(
        [sys.executable, "-c", SHOWN.format(paths=sys.path)],
        stdout=theirs,
        env=environment,
        check=True,
    )
    bar = os.read(ours, 10_000).decode().split("\r\x1b[K")
    os.close(ours), os.close(theirs)
    drawn = next(line for line in bar if "left" in line)
    assert all(word in drawn for word in ("[#", "loss", "lr 0.01", "samples/s"))
    assert len(drawn) < 120
