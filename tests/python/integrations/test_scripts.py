"""Scripts that know nothing of Stoker, run with it and without."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import free_port

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}


def trained_by(launcher, script, folder):
    """The change in all the weights, and what the run wrote to standard error."""
    folder.mkdir()
    command = [sys.executable, *launcher(), SCRIPTS / f"{script}.py", "weights.pt"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | OFFLINE, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    before, after = torch.load(folder / "weights.pt")
    changes = [(after[name] - each).flatten() for name, each in before.items()]
    return torch.cat([each for each in changes if each.is_floating_point()]), done.stderr


def assert_same_training(launcher, script, tmp_path):
    expected, _ = trained_by(launcher, script, tmp_path / "plain")
    ours, said = trained_by(lambda: [*launcher(), "-m", "stoker", "run"], script, tmp_path / "ours")
    # One other dropout mask would come to a tenth or so.
    assert (ours - expected).norm() < 1e-3 * expected.norm()
    assert re.search(r"calls +[1-9]\d+ by Stoker", said), said
    assert re.search(r"optimizer +fused\n +clipping +fused\n", said), said


@pytest.mark.parametrize("script", sorted(path.stem for path in SCRIPTS.glob("*.py")))
def test_a_script_trains_to_the_weights_that_it_has_without_stoker(script, tmp_path):
    assert_same_training(list, script, tmp_path)


def test_so_does_one_with_ddp_under_torchrun(tmp_path):
    def torchrun():
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]

    assert_same_training(torchrun, "with_torch_alone", tmp_path)
