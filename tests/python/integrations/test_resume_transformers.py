"""A Transformers run that is resumed from any of its checkpoints ends as the unbroken one."""

import multiprocessing
import random
import shutil

import host_jobs
import pytest
import torch
from host_jobs import (
    SftJob,
    Tokens,
    TokenStream,
    TransformersJob,
    attach,
    differences,
    import_offline,
    tokenizer,
    transformers,
)
from runs import Crash

import stoker

pytestmark = pytest.mark.slow
import_offline("peft")

WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
    "metric_for_best_model": "loss",
}


class Drawing(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        torch.rand(())

    on_train_begin = on_epoch_end = on_evaluate = on_save = on_epoch_begin


class EndingEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 2 == 0


def shuffled_stream():
    rows = Tokens(40).tokens.tolist()
    whole = import_offline("datasets").Dataset.from_dict({"input_ids": rows, "labels": rows})
    return whole.to_iterable_dataset(2).shuffle(seed=1, buffer_size=5)


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.fixture(autouse=True)
def _same_kernels():
    """So that a run that is not attached rounds as an attached one does."""
    with stoker.enable():
        yield


def trained(job, checkpoint=None):
    job.train(checkpoint)
    return job.outcome()


def assert_resumes(make, tmp_path, steps=None):
    """Attaching changes nothing, and neither does a break at each of those steps."""
    expected = trained(make(tmp_path / "plain"))
    assert not differences(trained(attach(make(tmp_path / "whole"))), expected)
    assert steps_in(tmp_path / "whole") == steps_in(tmp_path / "plain") != []
    for step in steps or steps_in(tmp_path / "whole"):
        job = attach(make(tmp_path / f"from-{step}"))
        random.seed(step)
        got = trained(job, tmp_path / f"whole/checkpoint-{step}")
        assert not differences(got, expected), f"from step {step}"


CASES = {
    "every step": (lambda: {"callbacks": [Drawing()]}, [1, 3, 4, 5, 8]),
    "no accumulation": (lambda: {"gradient_accumulation_steps": 1, "max_steps": 9}, [1, 7, 9]),
    "workers": (lambda: WORKERS, [3]),
    "persistent workers": (lambda: PERSISTENT, [4, 7]),
    "epochs cut short": (lambda: PERSISTENT | {"callbacks": [EndingEpochs()]}, [2]),
    "saved by epoch": (lambda: {"save_strategy": "epoch", "callbacks": [Drawing()]}, None),
    "evaluated by epoch": (
        lambda: PLATEAU | {"eval_strategy": "epoch", "num_train_epochs": 3},
        [4, 8],
    ),
    "grouped by length": (lambda: {"train_sampling_strategy": "group_by_length"}, [2, 6]),
    "a stream": (lambda: {"data": TokenStream(14), "max_steps": 8}, [1, 3, 7]),
    "a stream's workers": (lambda: PERSISTENT | {"data": TokenStream(14), "max_steps": 6}, [4]),
    "a shuffled stream": (
        lambda: {"data": shuffled_stream(), "max_steps": 23, "per_device_train_batch_size": 1},
        [12, 21],
    ),
    "a stream that is not dispatched": (
        lambda: {
            "data": TokenStream(14),
            "max_steps": 6,
            "accelerator_config": {"dispatch_batches": False},
        },
        [2, 3],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_as_the_plain_one(case, tmp_path):
    options, steps = CASES[case]
    assert_resumes(lambda folder: TransformersJob(folder, **options()), tmp_path, steps)


def test_so_does_lora_in_trl(tmp_path):
    assert_resumes(lambda folder: SftJob(folder), tmp_path, [3, 4])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_that_makes_its_generator_late(workers, tmp_path):
    class Inputs(Tokens):
        def __getitem__(self, index):
            return {"input_ids": self.tokens[index]}

    def make(folder):
        job = TransformersJob(folder, data=Inputs(20), dataloader_num_workers=workers, max_steps=6)
        words = tokenizer()
        words.mask_token = "w2"
        job.trainer.eval_dataset = Inputs(5)
        job.trainer.data_collator = transformers.DataCollatorForLanguageModeling(
            words, mlm_probability=0.5, seed=1
        )
        return job

    assert_resumes(make, tmp_path, [3, 4])


def test_persistent_workers_end_with_the_run(tmp_path):
    before = set(multiprocessing.active_children())
    job = attach(TransformersJob(tmp_path, max_steps=3, **PERSISTENT))
    job.train()
    assert set(multiprocessing.active_children()) <= before


def test_early_stopping_keeps_its_count_and_its_verdict(tmp_path):
    def make(folder):
        stopping = transformers.EarlyStoppingCallback(3, early_stopping_threshold=10)
        return TransformersJob(
            folder, eval_steps=1, metric_for_best_model="loss", callbacks=[stopping]
        )

    assert_resumes(make, tmp_path)
    assert steps_in(tmp_path / "whole") == [1, 2, 3, 4]


def test_a_run_that_a_callback_stopped_goes_on(tmp_path):
    class Preempted(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = state.global_step == 6

    expected = trained(TransformersJob(tmp_path / "plain", save_strategy="epoch"))
    attach(TransformersJob(tmp_path, save_strategy="epoch", callbacks=[Preempted()])).train()
    job = attach(TransformersJob(tmp_path, save_strategy="epoch"))
    job.resume()
    assert not differences(job.outcome(), expected)


def crash_in_save(job, count):
    """After the weights, and before the rest."""
    saves, save = iter(range(1, count + 1)), job.trainer._save_optimizer_and_scheduler

    def failing(folder):
        if next(saves) == count:
            raise Crash
        save(folder)

    job.trainer._save_optimizer_and_scheduler = failing
    with pytest.raises(Crash):
        job.train()


@pytest.mark.parametrize(
    ("step", "outcome", "by_path"),
    [(1, "the beginning", False), (3, "checkpoint-2", False), (3, "checkpoint-2", True)],
)
def test_a_save_that_was_cut_short_does_not_lose_the_run(step, outcome, by_path, tmp_path):
    options = {"max_steps": 5, "save_total_limit": 1}
    expected = trained(TransformersJob(tmp_path / "plain", **options))
    crash_in_save(attach(TransformersJob(tmp_path, **options)), step)
    job = attach(TransformersJob(tmp_path, **options))
    with pytest.warns(UserWarning, match=f"checkpoint-{step} never finished.* from {outcome}"):
        job.trainer.train(str(tmp_path / f"checkpoint-{step}") if by_path else True)
    assert not differences(job.outcome(), expected)
    assert steps_in(tmp_path) == [5]


def test_nor_does_one_that_was_replacing_the_only_checkpoint(tmp_path):
    class Saving(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            control.should_save = True

    def make(folder):
        options = {"max_steps": 6, "save_steps": 4, "save_total_limit": 1}
        return TransformersJob(folder, callbacks=[Saving()], **options)

    expected = trained(make(tmp_path / "plain"))
    crash_in_save(attach(make(tmp_path / "run")), 2)
    updates = []
    job = attach(make(tmp_path / "run"))
    job.trainer.add_callback(host_jobs.AfterUpdates(updates.append))
    job.resume()
    assert updates == [5, 6]
    assert not differences(job.outcome(), expected)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["checkpoint-6"]


@pytest.mark.parametrize("by_path", [False, True])
def test_a_finished_checkpoint_that_is_damaged_is_neither_skipped_nor_removed(by_path, tmp_path):
    attach(TransformersJob(tmp_path, max_steps=2)).train()
    folder = tmp_path / "checkpoint-2"
    (folder / "trainer_state.json").unlink()
    before = set(folder.iterdir())
    with pytest.raises(FileNotFoundError, match="trainer_state"):
        attach(TransformersJob(tmp_path, max_steps=2)).trainer.train(not by_path or str(folder))
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("is_link", [False, True])
def test_saving_a_step_again_keeps_the_users_files(is_link, tmp_path):
    def make(**options):
        return attach(TransformersJob(tmp_path / "run", max_steps=1, **options))

    make().train()
    folder = tmp_path / "run/checkpoint-1"
    (folder / "notes.txt").write_text("mine")
    if is_link:
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    crash_in_save(make(), 1)
    make().resume()
    make(save_only_model=True).train()
    assert (folder / "notes.txt").read_text() == "mine"
    assert not (folder / "optimizer.pt").exists()
    assert folder.is_symlink() == is_link
    assert not list(tmp_path.rglob("*.stoker-*"))


def test_so_does_a_first_save_that_was_cut_short(tmp_path):
    (notes := tmp_path / "checkpoint-2/notes.txt").parent.mkdir()
    notes.write_text("mine")
    crash_in_save(attach(TransformersJob(tmp_path, max_steps=2)), 2)
    with pytest.warns(UserWarning, match="checkpoint-2 never finished"):
        attach(TransformersJob(tmp_path, max_steps=2)).resume()
    assert notes.read_text() == "mine"


def test_only_the_best_checkpoint_is_left_at_the_end(tmp_path):
    options = {"eval_steps": 1, "metric_for_best_model": "step", "greater_is_better": False}
    job = attach(TransformersJob(tmp_path, max_steps=2, save_total_limit=1, **options))
    job.trainer.compute_metrics = lambda _: {"step": job.trainer.state.global_step}
    job.train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


BY_EPOCH = {"save_strategy": "epoch", "eval_strategy": "epoch"}


@pytest.mark.parametrize(
    ("hook", "step", "options", "saved"),
    [
        ("on_step_begin", 1, {"save_strategy": "no"}, 2),
        ("on_pre_optimizer_step", 2, {"save_steps": 3}, 3),  # All is due at this step.
        ("on_step_end", 4, PLATEAU | {"eval_steps": 2, "save_steps": 4}, 4),
        ("on_step_end", 2, BY_EPOCH, 2),
        ("on_epoch_end", 4, BY_EPOCH, 5),
        ("on_step_end", 8, {"save_steps": 3}, 8),
    ],
)
def test_a_save_just_in_time_resumes_exactly(hook, step, options, saved, tmp_path):
    def make(folder):
        return TransformersJob(folder, enable_jit_checkpoint=True, callbacks=[Drawing()], **options)

    expected = trained(make(tmp_path / "plain"))
    job = attach(make(tmp_path / "run"))
    host_jobs.preempt_at(job, hook, step)
    job.train()
    assert job.trainer.state.global_step == steps_in(tmp_path / "run")[-1] == saved
    job = attach(make(tmp_path / "run"))
    job.resume()
    assert not differences(job.outcome(), expected)
    assert set(steps_in(tmp_path / "run")) == {saved, *steps_in(tmp_path / "plain")}


def test_a_save_just_in_time_outlives_a_limit_that_keeps_only_the_best(tmp_path):
    options = {"eval_steps": 1, "metric_for_best_model": "loss", "save_total_limit": 1}
    job = attach(TransformersJob(tmp_path, enable_jit_checkpoint=True, **options))
    host_jobs.preempt_at(job, "on_step_end", 2)
    job.train()
    assert steps_in(tmp_path) == [1, 2]


def test_a_save_just_in_time_that_was_killed_at_its_start_is_passed_over(tmp_path):
    attach(TransformersJob(tmp_path, max_steps=1)).train()
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2/checkpoint-is-incomplete.txt").touch()
    with pytest.warns(UserWarning, match="checkpoint-2 never finished.* from checkpoint-1"):
        attach(TransformersJob(tmp_path, max_steps=2)).resume()


def test_a_save_in_the_middle_of_a_step_loses_no_batches(tmp_path):
    class Saving(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            job.trainer._save_checkpoint(model, None)

    def make(**options):
        return TransformersJob(tmp_path, max_steps=3, save_strategy="no", **options)

    job = attach(make(callbacks=[Saving()]))
    job.train()
    expected = trained(make(), tmp_path / "checkpoint-1")
    with pytest.warns(UserWarning, match="in the middle of a step"):
        assert not differences(trained(attach(make()), tmp_path / "checkpoint-1"), expected)


def test_a_chain_of_streams_has_no_length(tmp_path):
    def make(folder):
        data = torch.utils.data.ChainDataset([TokenStream(7), TokenStream(8)])
        return TransformersJob(folder, data=data, max_steps=2)

    assert_resumes(make, tmp_path, [1])


def test_a_subclass_is_given_its_arguments_as_they_came(tmp_path):
    class Bare(transformers.Trainer):
        def train(self):
            return super().train()

    class ByName(transformers.Trainer):
        def train(self, **options):
            return super().train(**options)

    jobs = [TransformersJob(tmp_path, max_steps=steps) for steps in (1, 2)]
    jobs[0].trainer.__class__, jobs[1].trainer.__class__ = Bare, ByName
    assert attach(jobs[0]).trainer.train().global_step == 1
    assert attach(jobs[1]).trainer.train(resume_from_checkpoint=True).global_step == 2


def test_a_checkpoint_that_a_plain_run_saved_over_is_a_plain_one(tmp_path):
    attach(TransformersJob(tmp_path, max_steps=1)).train()
    TransformersJob(tmp_path, max_steps=1, seed=7).train()
    with pytest.warns(UserWarning, match="written without stoker.attach"):
        attach(TransformersJob(tmp_path, max_steps=2, seed=7)).resume()


def test_callbacks_that_were_cut_short_after_a_save_are_called_again(tmp_path):
    class Crashing(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            raise Crash

    expected = trained(TransformersJob(tmp_path / "plain", max_steps=2, callbacks=[Drawing()]))
    with pytest.raises(Crash):
        attach(TransformersJob(tmp_path, max_steps=2, callbacks=[Crashing(), Drawing()])).train()
    job = attach(TransformersJob(tmp_path, max_steps=2, callbacks=[Drawing()]))
    job.resume()
    assert not differences(job.outcome(), expected)


def test_a_checkpoint_opens_without_stoker_as_any_other(tmp_path):
    TransformersJob(tmp_path / "plain", max_steps=4).train()
    attach(TransformersJob(tmp_path / "attached", max_steps=4)).train()
    plain, attached = (
        trained(TransformersJob(tmp_path / "on", max_steps=4), tmp_path / name / "checkpoint-2")
        for name in ("plain", "attached")
    )
    assert not differences(attached, plain)


@pytest.mark.parametrize("data", [Tokens, TokenStream])
def test_a_plain_checkpoint_resumes_as_in_transformers_and_then_exactly(data, tmp_path):
    def make(name):
        return TransformersJob(tmp_path / name, data=data(20), max_steps=7)

    make("plain").train()
    expected = trained(make("hosts"), tmp_path / "plain/checkpoint-1")
    with pytest.warns(UserWarning, match="written without stoker.attach"):
        got = trained(attach(make("moved")), tmp_path / "plain/checkpoint-1")
    assert not differences(got, expected)
    again = trained(attach(make("again")), tmp_path / "moved/checkpoint-2")
    assert not differences(again, expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"per_device_train_batch_size": 2}, "the batch size was 3, and is now 2"),
        ({"ignore_data_skip": True}, "ignore_data_skip is set"),
    ],
)
def test_a_place_that_cannot_be_used_is_left_to_transformers(change, cause, tmp_path):
    attach(TransformersJob(tmp_path, max_steps=2)).train()
    checkpoint = tmp_path / "checkpoint-1"
    expected = trained(TransformersJob(tmp_path / "hosts", max_steps=3, **change), checkpoint)
    with pytest.warns(UserWarning, match=cause):
        got = trained(attach(TransformersJob(tmp_path / "on", max_steps=3, **change)), checkpoint)
    assert not differences(got, expected)


def test_a_generator_that_cannot_be_found_is_warned_of(tmp_path):
    hidden = random.Random(0)

    class Hiding(Tokens):
        def __getitem__(self, index):
            tokens = self.tokens[index].roll(hidden.randrange(12))
            return {"input_ids": tokens, "labels": tokens}

    attach(TransformersJob(tmp_path, data=Hiding(20), max_steps=3)).train()
    shutil.rmtree(tmp_path / "checkpoint-3")
    with pytest.warns(UserWarning, match="the latest batches were not the same"):
        attach(TransformersJob(tmp_path, data=Hiding(20), max_steps=3)).resume()


def test_a_resume_fetches_only_the_two_latest_batches_again(tmp_path):
    fetched = []

    class Counted(Tokens):
        def __getitem__(self, index):
            fetched.append(index)
            return super().__getitem__(index)

    attach(TransformersJob(tmp_path, data=Counted(60), max_steps=8, save_steps=7)).train()
    whole, fetched[:] = list(fetched), []
    attach(TransformersJob(tmp_path, data=Counted(60), max_steps=8)).train(
        tmp_path / "checkpoint-7"
    )
    assert fetched == whole[13 * 3 :]
