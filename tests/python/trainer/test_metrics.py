"""What a Trainer measures, logs and keeps as its best."""

import copy
import math
import resource
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from runs import curve, make_trainer, quiet, records, samples
from support import assert_identical, classify, labelled, small_mlp
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import stoker

OF_LOGITS = {
    "forward_fn": lambda model, batch: model(batch[0]),
    "loss_fn": lambda output, batch: F.cross_entropy(output, batch[1]),
}


def best_of(name, **options):
    """For a metric that is 2, 3 and 1."""
    trainer = make_trainer(epochs=3, monitor=f"val_{name}", **options)
    trainer.metric_fn = lambda *_: {name: [2, 3, 1][trainer.epoch]}
    trainer.fit()
    return trainer.best.value


@pytest.mark.parametrize("name", ["accuracy", "macro_f1", "mAP", "top5Acc", "roc-auc", "rouge1"])
def test_a_score_rises(name):
    assert best_of(name) == 3


@pytest.mark.parametrize("name", ["dice_loss", "top1_error", "perplexity", "RMSE"])
def test_an_error_falls(name):
    assert best_of(name) == 1


@pytest.mark.parametrize("name", ["quality", "neg_loss", "brier_score", "accuracy_gap", "lossy"])
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(ValueError, match=f"val_{name}.*set mode="):
        best_of(name)
    assert (best_of(name, mode="max"), best_of(name, mode="min")) == (3, 1)


def test_a_plateau_scheduler_must_watch_the_same_way():
    with pytest.raises(ValueError, match=r"has mode='min'.*build it with mode='max'"):
        best_of("accuracy", schedule=ReduceLROnPlateau)
    assert best_of("accuracy", schedule=lambda optimizer: ReduceLROnPlateau(optimizer, "max")) == 3


def test_metric_fn_works_in_fp32():
    def metrics(output, _):
        return {"bytes": (output @ output.T).numpy().itemsize}

    trainer = make_trainer(metric_fn=metrics, config=quiet(dtype="bf16"), **OF_LOGITS)
    assert trainer.validate()["val_bytes"] == 4


def test_metrics_of_the_whole_set():
    from sklearn.metrics import f1_score
    from torchmetrics import MetricCollection
    from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

    f1 = MulticlassF1Score(5)
    others = MetricCollection({"accuracy": MulticlassAccuracy(5, average="micro")})
    seen = []

    class Collecting(stoker.Trainer):
        def test_end(self):
            count = len(seen)
            seen.clear()
            return {"samples": count}

    def metrics(output, batch):
        seen.extend(batch[1])
        for metric in (f1, others):
            metric.update(output, batch[1])
        return {"f1": f1, "others": others}

    trainer = make_trainer(Collecting, metric_fn=metrics, monitor="val_f1", epochs=3, **OF_LOGITS)
    history = trainer.fit()
    inputs, labels = samples(11).tensors
    guesses = trainer.model.eval()(inputs).argmax(1)
    assert history["val_f1"][-1] == pytest.approx(f1_score(labels, guesses, average="macro"))
    assert history["val_accuracy"][-1] == pytest.approx((guesses == labels).float().mean().item())
    assert (history["val_samples"], trainer.best.value) == ([11] * 3, max(history["val_f1"]))

    trainer = make_trainer(forward_fn=lambda m, b: {"loss": classify(m, b), "f1": f1})
    with pytest.raises(TypeError, match="train_step's 'f1' is a metric of a whole set"):
        trainer.fit()


def test_a_users_value_is_never_overwritten(tmp_path):
    def script(epochs):
        step = lambda model, batch: {"loss": classify(model, batch), "grad_norm": 7}  # noqa: E731
        trainer = make_trainer(forward_fn=step, run_dir=tmp_path, log_every=1, epochs=epochs)
        trainer.logging = lambda _: trainer.updates == 1 and trainer.log({"lr": 8})
        trainer.fit()

    script(1)
    script(2)
    assert curve(tmp_path, "grad_norm") == [(step, 7) for step in range(1, 11)]
    assert curve(tmp_path, "lr") == [(1, 8)]
    assert curve(tmp_path, "stoker_lr") == [(step, 0.01) for step in range(1, 11)]
    with pytest.raises(ValueError, match="'count' would be taken for the batch's weight"):
        make_trainer(metric_fn=lambda *_: {"count": 3}).validate()


@pytest.mark.filterwarnings("ignore:Stoker skipped")
def test_a_skipped_window_is_logged_and_is_in_no_mean(tmp_path):
    batches, losses = labelled(6), []
    batches[3][0][0, 0] = math.nan
    trainer = make_trainer(train_loader=batches, run_dir=tmp_path, config=quiet(grad_accum_steps=2))
    trainer.logging = lambda step: losses.append(step["loss"].item())
    made = trainer.fit()["train_loss"]
    assert made == [pytest.approx((sum(losses[:2]) + sum(losses[4:])) / 4)]
    assert records(tmp_path)[-1]["skipped"] == 1


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x)


def test_an_entry_that_may_be_an_input_is_not_dropped():
    triples = [(inputs, inputs > 0, labels) for inputs, labels in labelled(2)]
    options = {"forward_fn": None, "loss_fn": lambda out, batch: F.cross_entropy(out, batch[-1])}
    with pytest.raises(ValueError, match=r"has 3 entries.*pass a forward_fn"):
        make_trainer(model=Masked(12, 5), **options).validate(triples)
    plain = nn.Linear(12, 5)
    expected = sum(classify(plain, (x, y)).item() for x, _, y in triples) / 2
    assert make_trainer(model=plain, **options).validate(triples) == pytest.approx(
        {"val_loss": expected}
    )


@pytest.mark.parametrize("adapter", ["lora", "prompt"])
def test_a_pretrained_base_trains_in_training_mode_and_a_frozen_one_is_left(adapter):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    def pretrained():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)).eval()

    configs = {
        "lora": peft.LoraConfig(target_modules=["q_proj"]),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }
    student, teacher = peft.get_peft_model(pretrained(), configs[adapter]), pretrained()
    model = nn.ModuleList([student, teacher.requires_grad_(False), nn.BatchNorm1d(1).eval()])
    modes = []

    def forward(model, ids):
        modes.append([{layer.training for layer in part.modules()} for part in model])
        return student(input_ids=ids, labels=ids).loss

    batches = [torch.randint(9, (2, 5))]
    make_trainer(model=model, train_loader=batches, val_loader=None, forward_fn=forward).fit()
    assert modes == [[{True}, {False}, {False}]]


class Shrinking(stoker.Trainer):
    def on_epoch_end(self, metrics):
        with torch.no_grad():
            self.model[3].weight.mul_(0.1)


@pytest.mark.parametrize("where", ["memory", "run_dir", "another process"])
@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_weights_are_those_that_were_scored(mode, averaged, where, tmp_path):
    def script():
        run_dir = None if where == "memory" else tmp_path
        trainer = make_trainer(Shrinking, epochs=4, mode=mode, averaged=averaged, run_dir=run_dir)
        trainer.fit()
        return trainer

    trainer = script() and script() if where == "another process" else script()
    trainer.load_best()
    assert trainer.validate()["val_loss"] == trainer.best.value
    by_hand = classify(trainer.model.eval(), samples(11).tensors).item()
    assert by_hand == pytest.approx(trainer.best.value)


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="could not save|goes on"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("option", ["run_dir", "checkpoint_path"])
def test_fit_raises_if_its_last_save_failed_and_still_has_the_best(option, tmp_path):
    (trainer := make_trainer(**{option: tmp_path / "saved"})).fit()
    trainer.epochs = 3
    with full_disk(), pytest.raises(OSError, match="too large"):
        trainer.fit()
    trainer.load_best()
    assert (trainer.validate()["val_loss"], trainer.best.epoch) == (trainer.best.value, 3)


def test_a_best_that_could_not_be_saved_goes_into_the_next_checkpoint(tmp_path):
    def script():
        trainer = make_trainer(run_dir=tmp_path, epochs=3, monitor="val_f1")
        trainer.metric_fn = lambda *_: {"f1": [1, 3, 2][trainer.epoch]}
        return trainer

    (trainer := script()).epochs = 1
    trainer.fit()
    trainer.epochs = 2
    with full_disk(), pytest.raises(OSError, match="too large"):
        trainer.fit()
    expected = copy.deepcopy(trainer.model.state_dict())
    trainer.epochs = 3
    trainer.fit()
    (later := script()).fit()
    later.load_best()
    assert_identical(later.model.state_dict(), expected)


def test_a_schedule_free_run_is_judged_and_saved_at_its_evaluation_weights(tmp_path):
    from schedulefree import SGDScheduleFree

    def build():
        torch.manual_seed(0)
        return (model := small_mlp()), SGDScheduleFree(model.parameters(), 0.3), labelled(4)

    plain, optimizer, batches = build()
    losses = []
    for _ in range(3):
        optimizer.train()
        for batch in batches:
            optimizer.zero_grad()
            classify(plain, batch).backward()
            optimizer.step()
        optimizer.eval()
        losses.append(classify(plain, batches[0]).item())

    def script(name, **limit):
        model, optimizer, batches = build()
        options = {"forward_fn": classify, "config": quiet(), "run_dir": tmp_path / name}
        history = stoker.Trainer(model, optimizer, batches, batches[:1], **options, **limit).fit()
        return model.state_dict(), history["val_loss"]

    whole = script("whole", epochs=3)
    torch.testing.assert_close(whole, (plain.state_dict(), losses), rtol=1e-4, atol=1e-5)
    script("cut", max_updates=6)
    assert_identical(script("cut", epochs=3), whole)
    stoker.load_weights(exported := small_mlp(), tmp_path / "cut")
    assert_identical(exported.state_dict(), whole[0])
