"""Running the same script again."""

import os
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
from runs import (
    PEER,
    Augmented,
    Crash,
    PeerModel,
    checkpoint_names,
    crash_at,
    curve,
    flip_byte,
    make_trainer,
    quiet,
    samples,
)
from safetensors.torch import load_file, save_file
from support import assert_identical, small_mlp, snapshot
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import stoker


def cosine(total):
    return lambda optimizer: stoker.create_cosine_schedule(optimizer, 3, total)


def busy(run_dir, **options):
    """With all that has a state."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(12), small_mlp(0.2))
    defaults = {
        "train_loader": DataLoader(Augmented(38), 4, shuffle=True),
        "config": quiet(grad_accum_steps=3),
        "swa": stoker.SWA(model, 3, 1e-3),
        "max_updates": 24,
        "log_every": 3,
    }
    return make_trainer(
        model=model, schedule=cosine(24), averaged=True, run_dir=run_dir, **defaults | options
    )


def outcome(trainer, run_dir):
    history = trainer.fit()
    curves = [curve(run_dir, name) for name in ("loss", "val_loss", "train_loss", "lr")]
    return [snapshot(trainer.model), trainer.ema.state_dict(), history, curves, trainer.best]


@pytest.mark.parametrize("options", [{}, {"save_every": 5}, {"save_every": 1, "val_every": 3}])
def test_a_run_that_crashes_again_and_again_is_the_unbroken_one(options, tmp_path):
    expected = outcome(busy(tmp_path / "whole", **options), tmp_path / "whole")
    for update in (2, 7, 12, 13, 21):
        crash_at(busy(tmp_path / "cut", **options), update)
    for _ in range(2):
        assert_identical(outcome(busy(tmp_path / "cut", **options), tmp_path / "cut"), expected)


def test_a_stop_mid_epoch_with_augmentation_in_workers(tmp_path):
    def run(name, updates, seed):
        trainer = make_trainer(
            train_loader=DataLoader(Augmented(), 1, shuffle=True),
            config=quiet(num_workers=2),
            run_dir=tmp_path / name,
            max_updates=updates,
            seed=seed,
        )
        trainer.logging = lambda step: losses.setdefault(name, []).append(step["loss"])
        return trainer.fit(), snapshot(trainer.model)

    losses = {}
    expected = run("whole", 200, seed=0)
    run("cut", 130, seed=0)
    assert_identical(run("cut", 200, seed=1), expected)
    assert_identical(losses["cut"], losses["whole"])


def test_calls_of_run_add_up_in_a_script_that_is_run_again(tmp_path):
    def script(name, second):
        trainer = make_trainer(run_dir=tmp_path / name)
        trainer.run(2, trainer.train_loader)
        return trainer.run(second, trainer.train_loader), snapshot(trainer.model)

    expected = script("whole", 3)
    script("cut", 1)
    assert_identical(script("cut", 3), expected)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda total: None,
        cosine,
        lambda total: lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, total),
        lambda total: (
            lambda optimizer: lr_scheduler.SequentialLR(
                optimizer,
                [
                    lr_scheduler.LinearLR(optimizer, total_iters=2),
                    lr_scheduler.CosineAnnealingLR(optimizer, total - 2),
                ],
                [2],
            )
        ),
    ],
    ids=["constant", "cosine", "CosineAnnealingLR", "SequentialLR"],
)
@pytest.mark.parametrize("lr", [1e-2, 3e-3])
def test_more_epochs_and_another_rate_take_effect(schedule, lr, tmp_path):
    make_trainer(run_dir=tmp_path, epochs=2, schedule=schedule(10)).fit()
    fresh = make_trainer(epochs=4, lr=lr, schedule=schedule(20))
    resumed = make_trainer(run_dir=tmp_path, epochs=3, lr=lr, schedule=schedule(20))
    first_rate = []
    resumed.on_fit_start = lambda: first_rate.append(resumed.optimizer.param_groups[0]["lr"])
    resumed.fit()
    again = make_trainer(run_dir=tmp_path, epochs=4, lr=lr, schedule=schedule(20))
    rates = fresh.fit()["lr"]
    assert [*first_rate, *again.fit()["lr"][2:]] == pytest.approx(rates[1:], abs=1e-12)


def test_a_rate_that_training_has_cut_stays_cut_in_proportion(tmp_path, capsys):
    first = make_trainer(run_dir=tmp_path)
    first.on_epoch_end = lambda _: first.optimizer.param_groups[0].update(lr=1e-3)
    first.fit()
    assert make_trainer(run_dir=tmp_path, epochs=2).fit()["lr"][-1] == 1e-3
    history = make_trainer(run_dir=tmp_path, epochs=3, lr=2e-2, config=quiet(verbose=True)).fit()
    assert history["lr"][-1] == 2e-3
    assert "with lr 0.01 -> 0.02" in capsys.readouterr().out


def saving(run_dir, updates, **options):
    loader = [samples(4).tensors] * 2000
    options = {"save_every": 100, "mode": "max", "val_every": 100} | options
    return make_trainer(
        train_loader=loader, val_loader=None, run_dir=run_dir, max_updates=updates, **options
    )


def test_the_last_few_and_the_best_are_kept_whatever_their_times(tmp_path):
    saving(tmp_path, 1000, keep_last=3).fit()
    for path in (tmp_path / "checkpoints").rglob("*"):
        os.utime(path, (0, 0))
    (tmp_path / "checkpoints/update-900-mine").mkdir()
    saving(tmp_path, 1100).fit()
    kept = ["update-00000100", "update-00001000", "update-00001100", "update-900-mine"]
    assert checkpoint_names(tmp_path) == kept


@pytest.mark.parametrize("fault", ["killed", "cut short", "flipped", "manifest"])
def test_a_bad_last_save_warns_and_the_one_before_is_used(fault, tmp_path):
    (whole := saving(tmp_path, 200)).fit()
    last = tmp_path / "checkpoints/update-00000200"
    {
        "killed": (last / "manifest.json").unlink,
        "cut short": lambda: os.truncate(last / "optimizer.safetensors", 100),
        "flipped": lambda: flip_byte(last / "model.safetensors"),
        "manifest": lambda: flip_byte(last / "manifest.json", 300),
    }[fault]()
    resumed = saving(tmp_path, 200, seed=1)
    with pytest.warns(UserWarning, match=r"update-00000200.*Resuming from.*update-00000100"):
        resumed.fit()
    assert_identical(snapshot(resumed.model), snapshot(whole.model))
    assert [step for step, _ in curve(tmp_path, "loss")] == [50, 100, 150, 200]
    assert last.with_suffix(".damaged").exists() == (fault != "killed")


def test_a_run_is_never_started_afresh_over_checkpoints_that_it_cannot_use(tmp_path):
    saving(tmp_path, 100).fit()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match="resume=False, but"):
        saving(tmp_path, 200, resume=False).fit()
    with pytest.raises(ValueError, match="another model"):
        saving(tmp_path, 200, model=torch.nn.Linear(12, 5)).fit()
    assert {path: path.read_bytes() for path in files} == files
    flip_byte(tmp_path / "checkpoints/update-00000100/model.safetensors")
    for _ in range(2):
        with pytest.raises(ValueError, match="No earlier one is whole"):
            saving(tmp_path, 200).fit()


def test_an_earlier_checkpoint_is_not_trained_into_a_later_run(tmp_path):
    saving(tmp_path, 200).fit()
    (trainer := saving(tmp_path, 300)).load(tmp_path / "checkpoints/update-00000100")
    with pytest.raises(ValueError, match=r"loaded at update 100.*is later"):
        trainer.fit()


def test_two_runs_cannot_share_a_directory(tmp_path):
    def intrude():
        with pytest.raises(RuntimeError, match="in use by another run"):
            make_trainer(run_dir=tmp_path / "." / "").fit()
        results.append(
            subprocess.run(
                [PEER, "fit", tmp_path, data, "sgd", "1", "out"], capture_output=True, text=True
            )
        )

    results, data = [], write_samples(tmp_path)
    trainer = make_trainer(run_dir=tmp_path)
    trainer.on_fit_start = intrude
    trainer.fit()
    assert "in use by another run" in results[0].stderr


def test_a_full_disk_is_reported_and_training_goes_on(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    saving(tmp_path, 100).fit()
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        warns = pytest.warns(UserWarning, match="could not save the checkpoint of update [23]00")
        with warns, pytest.raises(OSError, match="update-00000300"):
            (trainer := saving(tmp_path, 300)).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint_names(tmp_path) == ["update-00000100"]
    (resumed := saving(tmp_path, 300)).fit()
    assert_identical(snapshot(resumed.model), snapshot(trainer.model))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, stoker.Terminated), (signal.SIGINT, KeyboardInterrupt)]
)
@pytest.mark.parametrize("calls", [5, 10, 12], ids=["mid-window", "last batch", "in validation"])
def test_a_signal_saves_where_the_run_is(number, error, calls, tmp_path):
    expected = outcome(busy(tmp_path / "whole"), tmp_path / "whole")
    trainer, seen = busy(tmp_path / "cut"), []
    trainer.model.register_forward_hook(
        lambda *_: seen.append(0) or (len(seen) == calls and os.kill(os.getpid(), number)) or None
    )
    with pytest.raises(error):
        trainer.fit()
    assert len(seen) == calls
    assert checkpoint_names(tmp_path / "cut") == [
        "update-00000001+2" if calls == 5 else "update-00000004"
    ]
    assert_identical(outcome(busy(tmp_path / "cut"), tmp_path / "cut"), expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_ctrl_c_at_the_very_end_does_not_reach_the_next_run(tmp_path):
    class Late(stoker.loggers.Logger):
        def log(self, step, values):
            pass

        def end(self):
            threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
            time.sleep(0.1)

    (trainer := make_trainer(run_dir=tmp_path)).add_logger(Late())
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert len(make_trainer().fit()["val_loss"]) == 1


def test_hooks_that_draw_or_evaluate_and_calls_that_are_past_change_nothing(tmp_path):
    class Sampling(stoker.Trainer):
        def on_fit_start(self):
            torch.randn(3)

        def on_epoch_end(self, metrics):
            self.model.eval()

        def logging(self, step_dict):
            assert self.model.training
            if self.updates == self.crash:
                raise Crash

    def script(name, crash=None):
        trainer = make_trainer(Sampling, run_dir=tmp_path / name, save_every=1)
        trainer.crash = crash
        for _ in range(3):
            trainer.run(1, trainer.train_loader)
        return snapshot(trainer.model), trainer.best, curve(tmp_path / name, "val_loss")

    with pytest.raises(Crash):
        script("cut", crash=13)
    assert_identical(script("cut"), script("whole"))


@pytest.mark.parametrize("hook", ["on_validation", "on_epoch_end"])
def test_a_fault_in_a_hook_saves_and_counts_the_check_once(hook, tmp_path):
    options = {"run_dir": tmp_path, "epochs": 3, "early_stopping_patience": 1}
    setattr(trainer := make_trainer(**options), hook, lambda metrics: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert checkpoint_names(tmp_path) == ["update-00000005"]
    assert make_trainer(**options).fit() == make_trainer(epochs=3).fit()


def test_the_programs_own_sigterm_handler_still_runs(tmp_path):
    handled = []
    before = signal.signal(signal.SIGTERM, lambda *_: handled.append(checkpoint_names(tmp_path)))
    try:
        trainer = make_trainer(run_dir=tmp_path)
        trainer.logging = lambda _: os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(stoker.Terminated):
            trainer.fit()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert handled == [["update-00000001"]]


@pytest.mark.slow
@pytest.mark.parametrize("turbo", [True, False])
def test_sigterm_to_the_whole_group_saves_and_ends_quietly(turbo, tmp_path):
    source = f"""
        import sys, time
        sys.path[:0] = {sys.path!r}
        from runs import *
        loader = DataLoader(Augmented(), 1, num_workers=1)
        config = quiet(num_workers=-1, turbo_dataloader={turbo})
        trainer = make_trainer(train_loader=loader, config=config, run_dir="{tmp_path}", epochs=99)
        trainer.logging = lambda _: trainer.updates == 3 and (print(flush=True), time.sleep(2))
        trainer.fit()
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGTERM)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 143)
    assert checkpoint_names(tmp_path)


def write_samples(directory):
    save_file(dict(zip("xy", samples().tensors, strict=True)), directory / "samples")
    return directory / "samples"


TWINS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-2),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 1e-2, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "lion": stoker.Lion,
}


@pytest.mark.parametrize("name", TWINS)
def test_python_and_cpp_take_turns_at_one_run(name, tmp_path):
    def in_cpp(run, updates):
        command = [
            PEER,
            "fit",
            tmp_path / run,
            write_samples(tmp_path),
            name,
            str(updates),
            tmp_path / "out",
        ]
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        )
        assert (result.returncode, result.stderr) == (0, "")
        return load_file(tmp_path / "out")

    def in_python(run, updates):
        optimizer = TWINS[name]((model := PeerModel()).parameters())
        stoker.Trainer(
            model,
            optimizer,
            DataLoader(samples(), 8, shuffle=True),
            DataLoader(samples(), 32),
            loss_fn=lambda output, batch: torch.nn.functional.cross_entropy(output, batch[1]),
            scheduler=stoker.create_cosine_schedule(optimizer, 5, 1000),
            ema=stoker.EMA(model, 0.9),
            config=quiet(grad_accum_steps=2),
            run_dir=tmp_path / run,
            max_updates=updates,
            log_every=2,
        ).fit()

    expected = in_cpp("whole", 20)
    in_cpp("shared", 7)
    in_python("shared", 14)
    # The norm sums the gradients in each language's order of the parameters.
    torch.testing.assert_close(in_cpp("shared", 20), expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        curve(tmp_path / "shared", "loss"), curve(tmp_path / "whole", "loss"), rtol=1e-5, atol=0
    )
