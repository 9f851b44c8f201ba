"""Tests of the executor, to be run where there is no network but loopback."""

import logging
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from jobs import make_trainer, on_ranks
from ray.cluster_utils import Cluster
from support import assert_identical

from stoker.executor import CpuAcceleratorConfig, GpuAcceleratorConfig, JobFailed, RayExecutor

FOLDER = Path.cwd()


def is_first_time(name):
    is_first = not (FOLDER / name).exists()
    (FOLDER / name).touch()
    return is_first


def train(run_dir=FOLDER / "run"):
    trainer = make_trainer(run_dir, "dp:2", save_every=1 if run_dir else None)

    def logging(_):
        if run_dir and trainer.accelerator.rank == 1:
            if trainer.updates == 2 and is_first_time("preempted"):
                os.kill(os.getpid(), signal.SIGTERM)
            if trainer.updates == 4 and is_first_time("crashed"):
                os.kill(os.getpid(), signal.SIGKILL)

    trainer.logging, first = logging, []
    trainer.on_fit_start = lambda: first.append(trainer.updates)
    trainer.fit()
    return first[0], trainer.model.state_dict()


def test_a_run_resumes_after_a_preemption_and_a_crash():
    config = CpuAcceleratorConfig(workers=2, backoff=0.01)
    results = RayExecutor.execute_resumable(train, config, 1, 1)
    assert results[0][0] >= 2
    assert_identical(results[1][1], on_ranks(2, lambda _: train(None))[0][1])


def test_a_worker_that_always_crashes_is_a_failure_and_the_waits_double():
    notes, handler = [], logging.Handler()
    handler.emit = lambda record: notes.append(record.args[0])
    logging.getLogger("stoker.executor").addHandler(handler)
    with pytest.raises(JobFailed, match="3 failures") as failed:
        RayExecutor.execute_resumable(
            lambda: os._exit(1), CpuAcceleratorConfig(backoff=0.01), 100, 2
        )
    assert (failed.value.preemptions, failed.value.failures, notes) == (0, 3, [0.01, 0.02])
    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        RayExecutor.execute(lambda: 1 / 0, CpuAcceleratorConfig())


def test_ranks_see_all_their_machines_gpus_and_take_their_own():
    def work():
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return sorted(visible), visible[int(os.environ["LOCAL_RANK"])] == str(*ray.get_gpu_ids())

    assert RayExecutor.execute(work, GpuAcceleratorConfig(workers=2)) == [(["0", "1"], True)] * 2


def test_a_machine_that_goes_away_is_a_preemption(cluster, node):
    def work():
        if is_first_time("started"):
            time.sleep(600)
        return os.environ["RANK"], os.environ["WORD"]

    config = CpuAcceleratorConfig(env={"WORD": "given"}, start_timeout=90, backoff=0.01)
    with ThreadPoolExecutor() as threads:
        job = threads.submit(RayExecutor.execute_resumable, work, config, 1, 0)
        while not (FOLDER / "started").exists() and not job.done():
            time.sleep(0.05)
        cluster.remove_node(node)
        cluster.add_node(num_cpus=2, object_store_memory=2**27)
        assert job.result() == [("0", "given")]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        os.environ.update(RAY_TMPDIR=logs, HOME=logs, RAY_worker_niceness="0")
        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 2**27}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            node = cluster.add_node(num_cpus=2, num_gpus=2, object_store_memory=2**27)
            ray.init(cluster.address)
            test_a_run_resumes_after_a_preemption_and_a_crash()
            test_a_worker_that_always_crashes_is_a_failure_and_the_waits_double()
            test_ranks_see_all_their_machines_gpus_and_take_their_own()
            test_a_machine_that_goes_away_is_a_preemption(cluster, node)
        finally:
            ray.shutdown()
            cluster.shutdown()
