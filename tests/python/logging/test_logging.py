"""The log, and the loggers that follow it, read back with their own packages."""

import json
import math
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from runs import crash_at, curve, make_trainer, records
from support import classify, isolated
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stoker
from stoker.loggers import Logger

NAMES = ("loss", "train_loss", "val_loss", "lr", "grad_norm")


def test_the_log_has_a_line_an_update_with_means_since_the_last(tmp_path):
    trainer, steps = make_trainer(run_dir=tmp_path, epochs=2, log_every=2), []
    trainer.logging = lambda step: steps.append(step["loss"].item())
    history = trainer.fit()
    assert [(record["step"], record["epoch"]) for record in records(tmp_path)] == [
        (2, 1),
        (4, 1),
        (5, 1),
        (6, 2),
        (8, 2),
        (10, 2),
    ]
    assert dict(curve(tmp_path, "loss"))[6] == pytest.approx((5 * steps[4] + 8 * steps[5]) / 13)
    assert curve(tmp_path, "val_loss") == [*zip((5, 10), history["val_loss"], strict=True)]


def test_values_that_are_not_finite_leave_the_log_valid_json(tmp_path):
    def forward(model, batch):
        return {"loss": classify(model, batch), 'a "b"\n': math.inf}

    make_trainer(run_dir=tmp_path, forward_fn=forward, log_every=5).fit()
    assert curve(tmp_path, 'a "b"\n') == [(5, None)]


def test_a_torn_line_and_what_followed_the_checkpoint_are_set_aside(tmp_path):
    crash_at(make_trainer(run_dir=tmp_path, epochs=2, log_every=1), 8)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    make_trainer(run_dir=tmp_path, epochs=2, log_every=1).fit()
    assert [record["step"] for record in records(tmp_path)] == [*range(1, 11)]
    assert (tmp_path / "metrics.jsonl.abandoned").read_text().count("step") == 3


def test_tensorboard_reads_a_resumed_run_without_gaps_or_doubles(tmp_path):
    cls = stoker.Trainer.add_on(stoker.TensorBoardAddon)
    for update in (8, 14):
        crash_at(make_trainer(cls, run_dir=tmp_path, epochs=4, log_every=1), update)
    make_trainer(cls, run_dir=tmp_path, epochs=4, log_every=1).fit()
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    for name in NAMES:
        steps, values = zip(*curve(tmp_path, name), strict=True)
        assert tuple(event.step for event in events.Scalars(name)) == steps
        assert [event.value for event in events.Scalars(name)] == pytest.approx(values, rel=1e-6)
    assert len(events.Scalars("loss")) == 20


def test_tensorboard_needs_no_run_dir(tmp_path):
    trainer = make_trainer(stoker.Trainer.add_on(stoker.TensorBoardAddon), log_dir=tmp_path / "a/b")
    for _ in range(2):
        trainer.run(1, trainer.train_loader)
    assert [
        event.step for event in EventAccumulator(str(tmp_path / "a/b")).Reload().Scalars("val_loss")
    ] == [5, 10]


class Recording(Logger):
    def __init__(self, fail=lambda step: False):
        self.steps, self.fail = [], fail

    def log(self, step, values):
        if self.fail(step):
            raise ConnectionError("https://me:hunter22@tracker refused s3cr3t-value")
        if "loss" in values:
            self.steps.append(step)


def logged(logger, **options):
    (trainer := make_trainer(log_every=1, **options)).add_logger(logger)
    return trainer


def test_a_logger_gets_each_step_once_and_a_new_one_gets_the_past(tmp_path):
    class Late(Recording):
        pass

    crash_at(logged(first := Recording(), run_dir=tmp_path, epochs=2), 9)
    (trainer := logged(second := Recording(), run_dir=tmp_path, epochs=2)).add_logger(
        late := Late()
    )
    trainer.fit()
    assert (first.steps, second.steps, late.steps) == ([*range(1, 9)], [9, 10], [*range(1, 11)])


def test_a_failing_logger_stops_nothing_loses_nothing_and_shows_no_secret():
    failures = [3]
    logger = Recording(lambda step: step in failures and failures.pop())
    logger.settings = {"auth": {"api_key": "s3cr3t-value"}}
    with pytest.warns(
        UserWarning,
        match=r"Recording failed: ConnectionError: https://\*\*\*@tracker refused \*\*\*",
    ):
        history = logged(logger).fit()
    assert history == make_trainer().fit()
    assert logger.steps == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "db://127.0.0.1/runs?user=me&password=hunter2&x=1"),
        ({}, "db://me:a/b#hunter2@c@127.0.0.1/runs"),
        ({}, "sent Authorization: Bearer hunter2"),
        ({}, "connect(api_key='a hunter2')"),
        ({"uri": "db://me:hunter2/b@127.0.0.1"}, "the port 'hunter2' is no number"),
        ({"uri": "db://127.0.0.1?token=a%20hunter2"}, "refused 'a hunter2'"),
        ({"auth": ("me", "a/hunter2")}, "GET /login/a%2Fhunter2"),
    ],
)
def test_no_spelling_of_a_secret_reaches_a_warning(settings, said):
    def begin(*_):
        raise ConnectionError(said)

    logger = Recording()
    logger.begin, logger.settings = begin, settings
    with pytest.warns(UserWarning, match=r"ConnectionError: .*\*\*\*") as caught:
        logged(logger).fit()
    assert "hunter2" not in str(caught[0].message)


@pytest.mark.parametrize(
    ("event", "raised", "status"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "failed"),
        (lambda: signal.raise_signal(signal.SIGTERM), stoker.Terminated, "killed"),
        (lambda: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt, "killed"),
    ],
)
def test_a_logger_is_told_how_each_fit_ended(event, raised, status, tmp_path):
    trainer, ends = logged(logger := Recording(), run_dir=tmp_path), []
    logger.end = lambda: ends.append(logger.status)
    trainer.logging = lambda _: event()
    with pytest.raises(raised):
        trainer.fit()
    trainer.logging = lambda _: None
    trainer.fit()
    assert ends == [status, "finished"]


def test_what_a_dead_logger_missed_is_sent_on_the_next_resume(tmp_path):
    with pytest.warns(UserWarning, match="Recording") as caught:
        logged(Recording(lambda step: step > 2), run_dir=tmp_path).fit()
    assert "3 records unsent" in str(caught[-1].message)
    logged(revived := Recording(), run_dir=tmp_path).fit()
    assert revived.steps == [3, 4, 5]


def test_a_logger_that_cannot_start_is_left_out():
    (logger := Recording()).begin = lambda *_: sys.exit("no login")
    with pytest.warns(UserWarning, match="without Recording.*no login"):
        logged(logger).fit()
    assert logger.steps == []


def test_training_does_not_wait_for_a_slow_logger():
    trained = threading.Event()
    trainer = logged(logger := Recording(lambda _: not trained.wait(60)))
    trainer.on_fit_end = trained.set
    trainer.fit()
    assert logger.steps == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_the_real_trackers_store_a_resumed_run_without_gaps_or_doubles(tmp_path):
    for phase in ("crash", "finish"):
        command = [sys.executable, Path(__file__).with_name("tracked.py"), phase]
        result = isolated(command, tmp_path, {"PYTHONPATH": os.pathsep.join(sys.path)})
        assert result.returncode == 0, result.stderr
        assert "Training goes on" not in result.stderr
    assert len(curve(tmp_path / "run", "loss")) == 10
    for tracker, stored in json.loads((tmp_path / "stored.json").read_text()).items():
        for name in NAMES:
            assert [(step, value) for key, step, value in stored if key == name] == curve(
                tmp_path / "run", name
            ), tracker
    for path in (tmp_path / "run").rglob("*"):
        assert not path.is_file() or b"a-token-that" not in path.read_bytes(), path
