"""A run's directory that is copied, replaced or removed while the run goes on."""

import fcntl
import os
import shutil
import signal
import struct
import subprocess
import sys

import pytest
from runs import curve, make_trainer
from support import assert_identical, run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stoker
from stoker import _C


def replace_log(run):
    shutil.copy(run / "metrics.jsonl", run / "new")
    (run / "new").replace(run / "metrics.jsonl")


def edit_log(run):
    (run / "new").write_text((run / "metrics.jsonl").read_text().replace(": ", ":").strip())
    (run / "new").replace(run / "metrics.jsonl")


def remove(run):
    run.rename(run.with_name("gone"))  # At once, since a logger's thread is writing there.
    shutil.rmtree(run.with_name("gone"), ignore_errors=True)


def put_back_a_backup(run):
    remove(run)
    shutil.copytree(run.with_name("backup"), run, dirs_exist_ok=True)


def is_locked_for_other_machines(run):
    with (run / ".lock").open() as lock:
        asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        return (
            struct.unpack_from("h", fcntl.fcntl(lock, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK
        )


@pytest.mark.parametrize("mishap", [replace_log, edit_log, remove, put_back_a_backup])
def test_the_lock_the_logs_and_the_saves_outlive_it(mishap, tmp_path):
    run, noted = tmp_path / "run", {}
    cls = stoker.Trainer.add_on(stoker.TensorBoardAddon)
    trainer = make_trainer(cls, run_dir=run, epochs=3, log_every=1)

    def logging(_):
        _C.wait_for_saves()
        if trainer.updates == 3:
            noted["id"] = (shutil.copytree(run, tmp_path / "backup") / "run_id").read_text()
        if trainer.updates == 8 and mishap is put_back_a_backup:
            shutil.rmtree(tmp_path / "backup/tensorboard")  # Copying would race with its thread.
        if trainer.updates == 8:
            mishap(run)
        if trainer.updates in (3, 8):
            with pytest.raises(RuntimeError, match="in use by another run"):
                make_trainer(run_dir=run).fit()
        if trainer.updates == 9:
            noted["is_locked"] = is_locked_for_other_machines(run)

    trainer.logging = logging
    history = trainer.fit()
    assert noted == {"id": (run / "run_id").read_text(), "is_locked": True}
    assert [step for step, _ in curve(run, "loss")] == [*range(1, 16)]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [*range(1, 16)]
    again = make_trainer(run_dir=run, epochs=3, log_every=1)
    again.logging = lambda _: pytest.fail("the finished run was not found")
    assert again.fit() == history
    assert_identical(again.model.state_dict(), trainer.model.state_dict())


def test_a_run_stops_if_another_machine_has_taken_its_replaced_directory(tmp_path):
    trainer, held = make_trainer(run_dir=tmp_path, log_every=1), []

    def logging(_):
        (tmp_path / ".lock").unlink()
        held.append((tmp_path / ".lock").open("w"))
        fcntl.lockf(held[0], fcntl.LOCK_EX)

    trainer.logging = logging
    with pytest.raises(RuntimeError, match="another run has taken it"):
        trainer.fit()
    held[0].close()
    assert not (tmp_path / "checkpoints").exists()


def test_a_forked_child_does_not_keep_the_lock_of_a_run_that_was_killed(tmp_path):
    source = f"""
import os, sys
sys.path[:0] = {sys.path!r}
from runs import make_trainer
def logging(_):
    if os.fork() == 0:
        print(flush=True)
        sys.stdin.read()
        os._exit(0)
    os.kill(os.getpid(), 9)
(trainer := make_trainer(run_dir={str(tmp_path)!r})).logging = logging
trainer.fit()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], env=os.environ, **pipes) as killed:
        assert (killed.stdout.readline(), killed.wait()) == (b"\n", -signal.SIGKILL)
        assert len(make_trainer(run_dir=tmp_path).fit()["train_loss"]) == 1


def test_a_save_that_torchrun_would_cut_short_is_warned_of(tmp_path):
    source = f"""
        import stoker, torch
        model = torch.nn.Linear(2, 1)
        optimizer, loss = torch.optim.SGD(model.parameters()), lambda output, _: output.mean()
        batches = [torch.ones(1, 2)]
        stoker.Trainer(model, optimizer, batches, loss_fn=loss, run_dir="{tmp_path}").fit()
    """
    result = run_python(source, TORCHELASTIC_RUN_ID="job", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0")
    assert result.returncode == 0, result.stderr
    assert "torchrun kills its ranks 0 s after SIGTERM" in result.stderr
