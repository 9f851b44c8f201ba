"""Ranks that die or hang, under real launchers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from jobs import (
    ENVIRONMENT,
    Model,
    accelerate,
    assert_within,
    errors_of,
    free_port,
    loader,
    loss_of,
    make_trainer,
    on_ranks,
    sgd,
    size_of,
    variables,
)
from support import BUILD, assert_identical, isolated

import stoker

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.parametrize("mesh", ["dp:3", "fsdp:3"])
@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_the_others_fail_and_say_where_to_look(fault, mesh):
    def work(rank):
        model = Model()
        accelerator = accelerate(model, sgd(model), loader(60, 2), mesh, distributed_timeout=5)
        for batch in accelerator.dataloader:
            if rank == 1 and accelerator.updates == 2:
                os.kill(os.getpid(), signal.SIGKILL) if fault == "dies" else time.sleep(600)
            accelerator.step(batch, loss_of)

    for error in errors_of(3, work, awaited=[0, 2]):
        assert "updates. There is no word from rank 1, so look there" in error


def test_a_rank_that_never_comes_is_named():
    def work(rank):
        model = Model()
        return rank == 1 or accelerate(model, sgd(model), distributed_timeout=2)

    assert "waited 2 s for rank 1" in errors_of(2, work)[0]


def test_a_job_on_two_hosts_survives_the_kill_of_a_rank(tmp_path):
    """Each host is a network namespace with its own torchrun."""
    launch = (
        f"{sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 "
        f"--master-addr 10.77.0.1 --local-addr 10.77.0.$host --node-rank $((host - 1)) "
        f"{HERE}/killed.py"
    )
    script = f"""
    set -e
    be_host() {{
      host=$1
      until ip link show link$host >/dev/null 2>&1; do sleep 0.05; done
      ip address add 10.77.0.$host/24 dev link$host
      ip link set lo up
      ip link set link$host up
      GLOO_SOCKET_IFNAME=link$host {launch}
    }}
    export -f be_host
    unshare --net bash -ec 'touch ready; be_host 2' &
    until [ -e ready ]; do sleep 0.05; done
    ip link add link1 type veth peer name link2 netns $!
    be_host 1
    wait $!
    """
    result = isolated(["bash", "-c", script], tmp_path, ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "killed").exists()
    assert (tmp_path / "resumed_at").read_text() in ("2", "3")

    def unbroken(_):
        trainer = make_trainer(mesh="fsdp:2")
        trainer.fit()
        return trainer.accelerator.full_state_dict()

    assert_identical(torch.load(tmp_path / "weights.pt"), on_ranks(2, unbroken)[0])


def test_the_ray_executor_on_a_real_local_cluster(tmp_path):
    command = ["bash", "-c", f"ip link set lo up && exec {sys.executable} {HERE}/on_ray.py"]
    result = isolated(command, tmp_path, ENVIRONMENT | {"RAY_USAGE_STATS_ENABLED": "0"})
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2,tp:2", "ep:2,sp:2"])
def test_a_cpp_program_trains_as_it_does_alone(mesh, tmp_path):
    program, environment = BUILD / "tests/cpp/ranks", os.environ | ENVIRONMENT
    subprocess.run([program, "dp:1", tmp_path / "one"], env=environment, check=True, timeout=120)
    command, size = [program, mesh, tmp_path / "many"], size_of(mesh)
    if mesh == "dp:2":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
        subprocess.run([*torchrun, *address, *command], env=environment, check=True, timeout=120)
    else:
        port = free_port()
        ranks = [
            subprocess.Popen(command, env=os.environ | variables(r, size, port))
            for r in range(size)
        ]
        assert [rank.wait(120) for rank in ranks] == [0] * size
    for name in ("one", "many"):
        stoker.export_weights(tmp_path / name, tmp_path / f"{name}.pt")
    assert_within(torch.load(tmp_path / "many.pt"), torch.load(tmp_path / "one.pt"))
