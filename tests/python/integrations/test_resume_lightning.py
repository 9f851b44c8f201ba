"""A Lightning run that is resumed from any of its checkpoints ends as the unbroken one."""

import os
import pickle
import random
import shutil
import signal
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from host_jobs import LightningJob, Tokens, TokenStream, attach, differences, import_offline
from lightning.pytorch.utilities import CombinedLoader
from runs import Crash
from torch.utils.data import DataLoader

import stoker

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty"),
    pytest.mark.filterwarnings("ignore:The dirpath has changed"),
    pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint"),
]

WORKERS = {"num_workers": 2}
PERSISTENT = WORKERS | {"persistent_workers": True}
EVERY = {"save_top_k": -1}
AFTER_VALIDATION = EVERY | {"save_on_train_epoch_end": False}
AFTER_EPOCH = EVERY | {"save_on_train_epoch_end": True}


class Cropped(Tokens):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__((index + self.epoch) % len(self))


class Telling(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.set_epoch(5 + trainer.current_epoch)


class Peeking(pl.Callback):
    def on_validation_start(self, trainer, module):
        if not trainer.sanity_checking:
            assert type(trainer.train_dataloader) is DataLoader
            next(iter(trainer.train_dataloader))


class Saving(pl.Callback):
    """From a hook of the user's own."""

    def __init__(self, hook):
        setattr(self, hook, self.save)

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            name = f"{trainer.fit_loop.total_batch_idx:02}.ckpt"
            trainer.save_checkpoint(Path(trainer.checkpoint_callback.dirpath, name))


def shuffled_stream():
    whole = import_offline("datasets").Dataset.from_dict({"input_ids": Tokens(40).tokens.tolist()})
    return DataLoader(whole.to_iterable_dataset(2).with_format("torch"), 2)


def two_loaders(mode):
    loaders = [DataLoader(Tokens(count), 2, shuffle=True) for count in (14, 6)]
    return CombinedLoader(loaders, mode)


@pytest.fixture(autouse=True)
def _same_kernels():
    """So that a run that is not attached rounds as an attached one does."""
    with stoker.enable():
        yield


def trained(job, checkpoint=None):
    job.train(checkpoint)
    return job.outcome()


def saved_in(folder):
    return sorted(folder.glob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns)


def assert_resumes(make, tmp_path, which=slice(None)):
    """Attaching changes nothing, and neither does a break at each of those checkpoints."""
    expected = trained(make(tmp_path / "plain"))
    assert not differences(trained(attach(make(tmp_path / "whole"))), expected)
    names = [path.name for path in saved_in(tmp_path / "plain")]
    assert sorted(path.name for path in saved_in(tmp_path / "whole")) == sorted(names) != []
    for name in names[which]:
        job = attach(make(tmp_path / f"from-{name}"))
        random.seed(name)
        assert not differences(trained(job, tmp_path / "whole" / name), expected), name
        later = {path.name for path in saved_in(tmp_path / f"from-{name}")}
        assert later == set(names[names.index(name) + 1 :]), name


ALL, SOME = slice(None), slice(2, 5)
CASES = {
    "every step": (dict, ALL),
    "the other package": (lambda: {"package": pytorch_lightning}, slice(2, 4)),
    "a progress bar": (lambda: {"enable_progress_bar": True}, slice(2, 4)),
    "counted in steps": (lambda: {"max_epochs": None, "max_steps": 6}, slice(1, None, 2)),
    "validated by epoch": (
        lambda: {"val_check_interval": 1.0, "schedule": "val_loss", "max_epochs": 3},
        slice(7, 8),
    ),
    "a plateau of the training loss": (
        lambda: {"schedule": "mean_loss", "max_epochs": 3},
        slice(6, 8),
    ),
    "within windows": (lambda: {"saving": AFTER_VALIDATION, "schedule": "epoch"}, ALL),
    "after the last validation": (
        lambda: {
            "saving": AFTER_VALIDATION,
            "val_check_interval": 1.0,
            "schedule": "val_loss",
            "max_epochs": 3,
        },
        ALL,
    ),
    "after epochs": (lambda: {"saving": AFTER_EPOCH, "schedule": "loss", "max_epochs": 3}, ALL),
    "workers": (lambda: {"workers": WORKERS}, slice(2, 3)),
    "persistent workers": (lambda: {"workers": PERSISTENT}, slice(3, 5)),
    "epochs cut short": (
        lambda: {"workers": PERSISTENT, "limit_train_batches": 3, "saving": AFTER_EPOCH},
        slice(1),
    ),
    "a stream": (lambda: {"loader": DataLoader(TokenStream(20), 3)}, slice(5)),
    "a stream's workers": (
        lambda: {"loader": DataLoader(TokenStream(18), 3, **PERSISTENT)},
        slice(2, 4),
    ),
    "a stream with a state": (lambda: {"loader": shuffled_stream()}, slice(8, 11)),
    "a cycled loader": (lambda: {"loader": two_loaders("max_size_cycle")}, SOME),
    "a loader that runs out": (lambda: {"loader": two_loaders("max_size")}, SOME),
    "an epoch that a hook sets": (
        lambda: {"loader": DataLoader(Cropped(20), 3), "callbacks": [Telling()]},
        SOME,
    ),
    "a hook that reads the loader": (lambda: {"callbacks": [Peeking()]}, SOME),
    "a growing window": (
        lambda: {
            "accumulate_grad_batches": 1,
            "callbacks": [pl.callbacks.GradientAccumulationScheduler({1: 3})],
        },
        slice(6, 9),
    ),
    "early stopping": (
        lambda: {
            "callbacks": [pl.callbacks.EarlyStopping("val_loss", 10, 2)],
            "saving": AFTER_VALIDATION,
            "max_epochs": 3,
        },
        ALL,
    ),
    "saved by a batch's hook": (
        lambda: {"callbacks": [Saving("on_train_batch_end")], "saving": {"save_top_k": 0}},
        slice(4, 8),
    ),
    "saved by an epoch's hook": (
        lambda: {"callbacks": [Saving("on_train_epoch_end")], "saving": {"save_top_k": 0}},
        ALL,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_as_the_plain_one(case, tmp_path):
    options, which = CASES[case]
    assert_resumes(lambda folder: LightningJob(folder, **options()), tmp_path, which)


def test_loaders_that_are_reloaded_are_made_as_they_were(tmp_path):
    def make(folder):
        job = LightningJob(folder, reload_dataloaders_every_n_epochs=2, max_epochs=4)
        job.loader = None

        def train_dataloader():
            picked = random.sample(range(40), 14 + 3 * job.trainer.current_epoch)
            return DataLoader(torch.utils.data.Subset(Tokens(40), picked), 3, shuffle=True)

        job.module.train_dataloader = train_dataloader
        return job

    assert_resumes(make, tmp_path, slice(4, 12, 2))


@pytest.mark.parametrize("is_saved_after_fit", [False, True])
def test_a_finished_run_can_be_made_longer(is_saved_after_fit, tmp_path):
    expected = trained(LightningJob(tmp_path / "plain"))
    job = attach(LightningJob(tmp_path, max_epochs=1, saving=AFTER_EPOCH))
    job.train()
    (path,) = saved_in(tmp_path)
    if is_saved_after_fit:
        job.trainer.save_checkpoint(path)
    assert not differences(trained(attach(LightningJob(tmp_path / "on")), path), expected)


def test_a_run_that_was_stopped_in_an_epoch_goes_on_in_it(tmp_path):
    attach(LightningJob(tmp_path, max_steps=2, saving=AFTER_EPOCH)).train()
    updates = []
    job = attach(LightningJob(tmp_path / "on", max_epochs=1, after_update=updates.append))
    job.train(*saved_in(tmp_path))
    assert updates == [2, 3, 4]


def test_a_save_on_sigterm_resumes_exactly(tmp_path):
    expected = trained(LightningJob(tmp_path / "plain"))

    def terminate(update):
        if update == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    saving = {"save_on_exception": True, "every_n_epochs": 0}
    with pytest.raises(SystemExit):
        attach(LightningJob(tmp_path, after_update=terminate, saving=saving)).train()
    job = attach(LightningJob(tmp_path / "on"))
    assert not differences(trained(job, *saved_in(tmp_path)), expected)


@pytest.mark.parametrize(("workers", "count"), [({}, 1), ({}, 5), (PERSISTENT, 4)])
def test_a_validation_that_sigterm_cuts_short_is_done_again(workers, count, tmp_path):
    class Terminating(pl.Callback):
        seen = 0

        def on_validation_batch_start(self, trainer, *_):
            self.seen += not trainer.sanity_checking
            if self.seen == count:
                os.kill(os.getpid(), signal.SIGTERM)

    expected = trained(LightningJob(tmp_path / "plain", workers=workers))
    saving = {"save_on_exception": True, "every_n_epochs": 0}
    job = LightningJob(tmp_path, workers=workers, callbacks=[Terminating()], saving=saving)
    with pytest.raises(SystemExit):
        attach(job).train()
    job = attach(LightningJob(tmp_path / "on", workers=workers))
    assert not differences(trained(job, *saved_in(tmp_path)), expected)


def test_slurms_requeue_is_not_taken_for_a_save_of_the_hook_that_it_interrupts(
    tmp_path, monkeypatch
):
    """The other ranks are elsewhere, and would not join in."""
    (tmp_path / "scontrol").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "1")

    def requeue(update):
        job.trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)

    job = LightningJob(tmp_path, after_update=requeue, max_steps=1, default_root_dir=tmp_path)
    attach(job).train()
    (saved,) = torch.load(tmp_path / "hpc_ckpt_2.ckpt", weights_only=True)["stoker"]["ranks"]
    assert saved == {"inexact": "the checkpoint was saved in SLURM's signal handler"}


def test_a_save_that_was_cut_short_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    """From another disk, the move of Lightning's temporary file is a copy."""
    expected = trained(LightningJob(tmp_path / "plain"))
    saving, moves = {"every_n_train_steps": 1, "save_last": True, "save_top_k": 0}, []

    def move(source, target):
        moves.append(target)
        Path(target).write_bytes(Path(source).read_bytes()[: 100 if len(moves) == 3 else None])
        Path(source).unlink()
        if len(moves) == 3:
            raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move)
        with pytest.raises(Crash):
            attach(LightningJob(tmp_path / "run", saving=saving)).train()
    assert torch.load(tmp_path / "run/last.ckpt", weights_only=True)["global_step"] == 2
    assert not differences(
        trained(attach(LightningJob(tmp_path / "run", saving=saving)), "last"), expected
    )
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["last.ckpt"]


def test_a_link_to_the_last_checkpoint_never_dangles(tmp_path):
    job = attach(LightningJob(tmp_path, saving={"every_n_train_steps": 1, "save_last": "link"}))
    remove, is_there = job.trainer.strategy.remove_checkpoint, []

    def checked(path):
        remove(path)
        is_there.append((tmp_path / "last.ckpt").exists())

    job.trainer.strategy.remove_checkpoint = checked
    job.train()
    assert is_there == [True] * 7
    assert (tmp_path / "last.ckpt").readlink() == Path("epoch=1-step=8.ckpt")


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_checkpoints_move_to_and_from_plain_lightning(tmp_path):
    LightningJob(tmp_path / "plain").train()
    attach(LightningJob(tmp_path / "attached")).train()
    plain, attached = (tmp_path / name / "epoch=0-step=2.ckpt" for name in ("plain", "attached"))
    keys = [torch.load(path, weights_only=True).keys() for path in (plain, attached)]
    assert keys[1] ^ keys[0] == {"stoker"}
    expected = trained(LightningJob(tmp_path / "hosts"), plain)
    assert not differences(trained(LightningJob(tmp_path / "without"), attached), expected)
    with pytest.warns(UserWarning, match="written without stoker.attach"):
        assert not differences(trained(attach(LightningJob(tmp_path / "moved")), plain), expected)
    again = trained(attach(LightningJob(tmp_path / "again")), saved_in(tmp_path / "moved")[1])
    assert not differences(again, expected)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize(
    ("hook", "batch", "cause"),
    [
        ("on_train_batch_start", 3, "saved in on_train_batch_start"),
        ("on_train_batch_end", 2, "was 20 samples fetched in batches of 3, and is now .* of 2"),
    ],
)
def test_a_place_that_cannot_be_used_is_left_to_lightning(hook, batch, cause, tmp_path):
    options = {"max_epochs": 1, "saving": {"save_top_k": 0}}
    attach(LightningJob(tmp_path, callbacks=[Saving(hook)], **options)).train()

    def make():
        loader = DataLoader(Tokens(20), batch)
        return LightningJob(tmp_path / "on", loader=loader, **options)

    job, updates = attach(make()), []
    job.module.after_update = updates.append
    with pytest.warns(UserWarning, match=cause):
        job.train(tmp_path / "03.ckpt")
    plain, expected = make(), []
    plain.module.after_update = expected.append
    plain.train(tmp_path / "03.ckpt")
    assert updates == expected != []


def test_the_last_checkpoint_is_a_copy_where_there_are_no_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no links here")

    monkeypatch.setattr(os, "symlink", refuse)
    saving = {"every_n_train_steps": 1, "save_last": "link"}
    attach(LightningJob(tmp_path, max_steps=2, saving=saving)).train()
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 2


@pytest.mark.filterwarnings("ignore:.*was called without a model")
@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint available")
def test_a_rank_that_raised_saves_without_the_others(tmp_path, monkeypatch):
    def crash(update):
        monkeypatch.setattr(pl.Trainer, "world_size", 2)  # The other is not there to answer.
        raise Crash

    callbacks = [pl.callbacks.OnExceptionCheckpoint(tmp_path)]
    with pytest.raises(Crash):
        attach(LightningJob(tmp_path, after_update=crash, callbacks=callbacks)).train()
    saved = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)
    assert saved["stoker"]["ranks"] == [{"inexact": "the checkpoint was saved in on_exception"}] * 2


def test_a_hook_that_misses_its_start_does_not_stop_a_resume(tmp_path):
    def make(folder):
        job, kept = attach(LightningJob(folder, max_steps=2)), []
        job.module.on_train_batch_start = lambda *_: kept.append(0)
        job.module.after_update = lambda _: kept.pop()
        return job

    make(tmp_path).train()
    job = make(tmp_path / "on")
    with pytest.warns(UserWarning, match="Module.on_train_batch_end .* raised IndexError"):
        job.train(saved_in(tmp_path)[0])
    assert job.trainer.global_step == 2


def test_a_hook_that_was_still_to_come_gets_the_steps_outputs(tmp_path):
    job, seen = attach(LightningJob(tmp_path, max_steps=1)), []
    step, extra = job.module.training_step, [(1, "a"), np.arange(2)]
    job.module.training_step = lambda batch: {"loss": step(batch), "extra": extra}
    job.train()
    job = attach(LightningJob(tmp_path / "on", max_steps=1))
    job.module.on_train_batch_end = lambda outputs, *_: seen.append(outputs["extra"])
    job.train(*saved_in(tmp_path))
    assert repr(seen) == repr([extra])


def test_a_run_that_stopped_early_goes_on_with_more_patience_or_no_limit(tmp_path):
    def make(folder, *patiences):
        callbacks = [pl.callbacks.EarlyStopping("val_loss", 10, each) for each in patiences]
        return LightningJob(folder, callbacks=callbacks, saving=AFTER_VALIDATION)

    attach(make(tmp_path, 1)).train()
    for patiences in ([2], []):
        expected = trained(make(tmp_path / "plain", *patiences))
        got = trained(attach(make(tmp_path / "on", *patiences)), saved_in(tmp_path)[-1])
        assert not differences(got, expected)


def test_the_trainer_can_be_sent_to_spawned_ranks(tmp_path):
    job = attach(LightningJob(tmp_path, max_epochs=1))
    copied = pickle.loads(pickle.dumps(job.trainer))
    assert list(map(type, copied.callbacks)) == list(map(type, job.trainer.callbacks))
