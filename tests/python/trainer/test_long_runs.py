"""What a save or a call of fit reads and writes must not grow with the run's past."""

import json
import math
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from runs import checkpoint_names, countdown, crash_at, curve, flip_byte, one_sample, records
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stoker
from stoker.loggers import Logger

WithTensorBoard = stoker.Trainer.add_on(stoker.TensorBoardAddon)


def traffic():
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"]) + int(counts["wchar"])


@contextmanager
def counting_bytes(counts):
    before = traffic()
    yield
    counts.append(traffic() - before)


def train_to(trainer, epochs, *, saves_each=0):
    """The last `saves_each` epochs are saved one by one."""
    for limit, save_every in ((epochs - saves_each, 10**6), (epochs, None)):
        trainer.epochs, trainer.options.save_every = limit, save_every
        history = trainer.fit()
    return history


def sealed_files(checkpoint):
    part = json.loads((checkpoint / "manifest.json").read_text())["parts"]["trainer"]
    return [checkpoint / file["name"] for file in part.get("sealed", {}).values()]


def falling(epochs):
    return [-float(epoch) for epoch in range(epochs)]


class Steps(Logger):
    def __init__(self):
        self.steps = []

    def log(self, step, values):
        if "loss" in values:
            self.steps.append(step)


@pytest.mark.parametrize("keep_last", [1, 2, 3])
def test_a_save_costs_the_same_after_eight_times_the_epochs(keep_last, tmp_path):
    trainer, counts = countdown(tmp_path, keep_last=keep_last), []
    for epochs in (512, 4096):
        train_to(trainer, epochs + 10, saves_each=5)
        with counting_bytes(counts):
            trainer.epochs += 10
            trainer.fit()
    assert counts[1] < 1.05 * counts[0]
    assert countdown(tmp_path, epochs=4116).fit()["train_loss"] == falling(4116)


def test_saving_over_a_checkpoint_keeps_its_sealed_files_unless_they_were_touched(tmp_path):
    train_to(trainer := countdown(tmp_path / "run"), 300)
    trainer.save(saved := tmp_path / "saved")
    (file,) = sealed_files(saved)
    inode = file.stat().st_ino
    trainer.save(saved)
    assert [path.stat().st_ino for path in sealed_files(saved)] == [inode]
    flip_byte(file)
    trainer.save(saved)
    (other := countdown(None)).load(saved)
    assert other.history["train_loss"] == falling(300)
    assert [*saved.glob("sealed*")] == sealed_files(saved)


@pytest.mark.parametrize("epochs", [256, 257, 800, 1025])
def test_a_checkpoint_has_all_the_history_by_itself(epochs, tmp_path):
    train_to(countdown(tmp_path / "run"), epochs, saves_each=4)
    copy = shutil.copytree(tmp_path / f"run/checkpoints/update-{epochs:08}", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    (trainer := countdown(None)).load(copy)
    assert trainer.history == {"train_loss": falling(epochs), "lr": [1] * epochs, "val_loss": []}

    manifest = json.loads((copy / "manifest.json").read_text())
    assert manifest["version"] == (4 if epochs > 256 else 1)
    state, losses = manifest["parts"]["trainer"]["state"], []
    for block in state.get("early_history", []):
        file = manifest["parts"]["trainer"]["sealed"][block["values"]["$tensor"]]["name"]
        losses += load_file(copy / file)["values"][block["names"].index("train_loss")].tolist()
    assert losses + state["history"]["train_loss"] == falling(epochs)


def test_a_value_that_begins_late_is_nan_before(tmp_path):
    train_to(trainer := countdown(tmp_path), 520)
    trainer.val_loader = one_sample()
    trainer.options.val_every = 200
    history = train_to(trainer, 800)
    assert [math.isnan(value) for value in history["val_loss"]] == [True] * 599 + [False] * 201
    (resumed := countdown(None)).load(tmp_path)
    torch.testing.assert_close(resumed.history, history, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("epochs", [257, 258, 259, 260])
def test_a_damaged_file_of_history_spares_the_checkpoint_before(epochs, tmp_path):
    train_to(countdown(tmp_path), epochs, saves_each=6)
    flip_byte(*sealed_files(tmp_path / f"checkpoints/update-{epochs:08}"))
    with pytest.warns(UserWarning, match=rf"sealed.* checksum.*Resuming from.*0{epochs - 1}"):
        assert countdown(tmp_path, epochs=epochs).fit()["train_loss"] == falling(epochs)


@pytest.mark.parametrize(("best", "last"), [(257, 262), (260, 261), (260, 262), (260, 264)])
def test_a_damaged_file_of_history_spares_the_best_when_only_one_other_is_kept(
    best, last, tmp_path
):
    train_to(trainer := countdown(tmp_path, keep_last=1), best - 1, saves_each=3)
    trainer.options.min_delta = 0
    train_to(trainer, best, saves_each=1)
    trainer.options.min_delta = 1e9
    train_to(trainer, last, saves_each=last - best)
    assert checkpoint_names(tmp_path) == [f"update-{best:08}", f"update-{last:08}"]
    flip_byte(*sealed_files(tmp_path / f"checkpoints/update-{last:08}"))
    (loaded := countdown(None)).load(tmp_path / f"checkpoints/update-{best:08}")
    assert loaded.history["train_loss"] == falling(best)


@pytest.mark.parametrize("mishap", [flip_byte, Path.unlink])
@pytest.mark.parametrize("keep_last", [1, 2])
def test_a_file_of_history_that_was_touched_is_not_passed_on(mishap, keep_last, tmp_path):
    train_to(trainer := countdown(tmp_path, keep_last=keep_last), 300, saves_each=4)
    for file in tmp_path.glob("checkpoints/*/sealed*"):
        mishap(file)
    train_to(trainer, 302, saves_each=2)
    for name in checkpoint_names(tmp_path)[-keep_last:]:
        (loaded := countdown(None)).load(tmp_path / "checkpoints" / name)
        assert loaded.history["train_loss"] == falling(int(name[-3:]))


def test_a_load_that_fails_leaves_the_whole_history(tmp_path):
    class Refusing(torch.nn.Identity):
        def load_state_dict(self, state):
            if self.training:
                self.eval()
                raise ValueError("not this one")

    (trainer := countdown(tmp_path / "run")).register_state("refusing", Refusing())
    train_to(trainer, 300)
    trainer.save(tmp_path / "earlier")
    train_to(trainer, 600)
    with pytest.raises(ValueError, match="not this one"):
        trainer.load(tmp_path / "earlier")
    assert trainer.history["train_loss"] == falling(600)


@pytest.mark.slow
def test_a_run_knows_each_of_many_loaders_and_its_manifest_lists_only_the_last(tmp_path):
    trainer = countdown(tmp_path)
    for value in range(260):
        trainer.run(1, one_sample(value))
    manifest = json.loads((tmp_path / "checkpoints/update-00000260/manifest.json").read_text())
    assert len(manifest["parts"]["trainer"]["state"]["data"]) == 4
    for value in (0, 255, 259):
        assert countdown(tmp_path).run(1, one_sample(value))["train_loss"] == falling(260)
    with pytest.raises(ValueError, match="other data"):
        countdown(tmp_path).run(1, one_sample(260))


def test_a_run_that_keeps_many_checkpoints_prunes_once_it_has_more(tmp_path):
    countdown(tmp_path, epochs=3, keep_last=5).fit()
    countdown(tmp_path, epochs=7, keep_last=5).fit()
    assert checkpoint_names(tmp_path) == [f"update-{update:08}" for update in (1, 3, 4, 5, 6, 7)]


def test_a_call_of_fit_costs_the_same_after_eight_times_the_log(tmp_path):
    trainer, counts = countdown(tmp_path, WithTensorBoard, log_every=1), []
    trainer.add_logger(logger := Steps())
    for epochs in (512, 4096):
        train_to(trainer, epochs + 10, saves_each=5)
        with counting_bytes(counts):
            trainer.epochs += 1
            trainer.fit()
    assert counts[1] < 1.05 * counts[0]
    steps = [*range(1, 4108)]
    events = EventAccumulator(str(tmp_path / "tensorboard"), {"scalars": 0}).Reload()
    assert [event.step for event in events.Scalars("loss")] == steps
    assert logger.steps == steps == [record["step"] for record in records(tmp_path)]


def test_a_resume_reads_only_the_end_of_a_long_log(tmp_path):
    crash_at(countdown(tmp_path, epochs=4000, save_every=3000, log_every=1), 3100)
    log, counts = tmp_path / "metrics.jsonl", []
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines[:2990], "a note\n" * 2000, *lines[2990:], '{"step": 31']))
    resumed = countdown(tmp_path, epochs=3000, log_every=1)
    with counting_bytes(counts):
        resumed.fit()
    assert log.read_text() == "".join([*lines[:2990], "a note\n" * 2000, *lines[2990:3000]])
    assert log.with_suffix(".jsonl.abandoned").read_text() == "".join(lines[3000:]) + '{"step": 31'
    assert counts[0] < log.stat().st_size


def test_lines_that_a_user_adds_for_early_steps_do_not_hide_the_abandoned_ones(tmp_path):
    crash_at(countdown(tmp_path, epochs=100, save_every=50, log_every=1), 70)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        for step in range(1, 51):
            print(json.dumps({"step": step, "test_accuracy": 0.5, "note": "x" * 200}), file=log)
    countdown(tmp_path, epochs=100, save_every=50, log_every=1).fit()
    assert [step for step, _ in curve(tmp_path, "loss")] == [*range(1, 101)]


def test_a_run_that_moves_to_a_copy_leaves_the_originals_events_alone(tmp_path):
    trainer = countdown(tmp_path / "a", WithTensorBoard, log_every=1, epochs=3)
    trainer.fit()
    trainer.options.run_dir = str(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    train_to(trainer, 9)
    for name, steps in {"a": 3, "b": 9}.items():
        events = EventAccumulator(str(tmp_path / name / "tensorboard")).Reload()
        assert [each.step for each in events.Scalars("loss")] == [*range(1, steps + 1)]


@pytest.mark.parametrize("event", ["gone back", "file removed", "trained by another"])
def test_tensorboard_follows_what_happened_between_two_calls(event, tmp_path):
    trainer = countdown(run := tmp_path / "run", WithTensorBoard, log_every=1, epochs=3)
    trainer.fit()
    trainer.save(tmp_path / "early")
    train_to(trainer, 6)
    if event == "gone back":
        shutil.rmtree(run / "checkpoints")
        trainer.load(tmp_path / "early")
        trainer.optimizer.param_groups[0]["lr"] = 2
    elif event == "file removed":
        shutil.rmtree(run / "tensorboard")
    else:
        countdown(run, log_every=1, epochs=8).fit()
        trainer.load(run)
    train_to(trainer, 9)
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == curve(run, "loss")
    assert len(curve(run, "loss")) == 9


def test_a_logger_that_has_lost_a_name_gets_it_again_from_the_start(tmp_path):
    (trainer := countdown(tmp_path, log_every=1)).add_logger(logger := Steps())
    train_to(trainer, 200)
    logger.begin = lambda *_: {name: 200 for name in records(tmp_path)[-1] if name != "loss"}
    trainer.fit()
    assert logger.steps == [*range(1, 201)] * 2
