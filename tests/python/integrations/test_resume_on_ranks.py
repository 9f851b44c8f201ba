"""What several ranks add to an attached run's resume: DDP's sums, and signals that not all hear."""

import contextlib
import os
import signal
import warnings

import pytest
import torch
from host_jobs import JOBS, LightningJob, TransformersJob, attach, differences, preempt_at
from jobs import on_ranks, outcomes

import stoker

pytestmark = pytest.mark.slow


def as_under_torchrun(rank):
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"]}
    os.environ |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "job"}
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".*unbroken")
    stoker.enable()


def trained(job, checkpoint=None):
    job.train(checkpoint)
    return job.outcome()


@pytest.mark.parametrize(
    ("host", "name"), [("transformers", "checkpoint-{}"), ("lightning", "epoch=0-step={}.ckpt")]
)
def test_three_ranks_sum_their_gradients_as_in_the_unbroken_run(host, name, tmp_path):
    """DDP lays out its buckets anew between the first step and the second."""

    def work(rank):
        as_under_torchrun(rank)

        def make(folder):
            return JOBS[host](tmp_path / folder, max_steps=4)

        expected = trained(make("plain"))
        ends = [trained(attach(make("whole")))]
        for step in (1, 2):
            torch.distributed.barrier()
            ends.append(trained(attach(make("on")), tmp_path / "whole" / name.format(step)))
        return [differences(each, expected) for each in ends]

    assert on_ranks(3, work)[0] == [[]] * 3


def test_a_just_in_time_checkpoint_that_one_rank_asks_for_is_made_by_all(tmp_path):
    def work(rank):
        as_under_torchrun(rank)
        options = {"max_steps": 4, "save_strategy": "no", "enable_jit_checkpoint": True}
        expected = trained(TransformersJob(tmp_path, **options))
        job = attach(TransformersJob(tmp_path, **options))
        if rank == 1:
            preempt_at(job, "on_pre_optimizer_step", 1)
        job.train()
        torch.distributed.barrier()
        got = trained(attach(TransformersJob(tmp_path, **options)), tmp_path / "checkpoint-2")
        return job.trainer.state.global_step, differences(got, expected)

    assert on_ranks(2, work) == [(2, [])] * 2


def terminated_lightning(folder, rank, hearers):
    def terminate(update):
        if update == 2 and rank in hearers:
            os.kill(os.getpid(), signal.SIGTERM)

    saving = {"save_on_exception": True, "every_n_epochs": 0}
    job = LightningJob(folder, after_update=terminate, saving=saving, max_steps=4)
    with contextlib.suppress(SystemExit):
        attach(job).train()


def test_lightning_resumes_exactly_from_a_sigterm_to_all_ranks(tmp_path):
    def work(rank):
        as_under_torchrun(rank)
        expected = trained(LightningJob(tmp_path / "plain", max_steps=4))
        terminated_lightning(tmp_path, rank, hearers={0, 1})
        job = attach(LightningJob(tmp_path / "on", max_steps=4))
        return differences(trained(job, *tmp_path.glob("*.ckpt")), expected)

    assert on_ranks(2, work)[0] == []


def test_a_sigterm_to_the_first_rank_alone_still_leaves_lightnings_checkpoint(tmp_path):
    def work(rank):
        as_under_torchrun(rank)
        terminated_lightning(tmp_path, rank, hearers={0})

    assert outcomes(2, work, awaited=[0]) == [None]
    saved = torch.load(*tmp_path.glob("*.ckpt"), weights_only=True)
    assert saved["global_step"] == 2
    assert "did not stop all ranks" in saved["stoker"]["ranks"][0]["inexact"]
