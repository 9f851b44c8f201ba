"""`stoker run` must be the Python that it replaces, in all but speed."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
STOKER = [sys.executable, "-m", "stoker"]
TRAINS = """
import torch

def train():
    layer = torch.nn.Linear(64, 64)
    layer(torch.randn(64, 64)).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *command, launcher=(*STOKER, "run"), **environment):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return subprocess.run(
            [*launcher, *(command or ["script.py"])],
            cwd=tmp_path,
            env=os.environ | environment,
            input="typed",
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_the_script_sees_what_it_would_under_python(run, tmp_path, program):
    source = """
        import json, os, sys
        facts = [__name__, sys.argv, sys.path, input(), "torch" in sys.modules, sys.flags.optimize]
        print(json.dumps([*facts, sys.stdout.write_through, sorted(os.sched_getaffinity(0))]))
        sys.exit(7)
    """
    command = [*program, "--", "-m", "--help", "", "two words", "run"]
    environment = {"PYTHONPATH": str(tmp_path / "mine"), "OMP_PROC_BIND": "true"}
    python = [sys.executable, "-O", "-u"]
    plain = run(source, *command, launcher=python, **environment)
    ours = run(source, *command, launcher=[*python, "-m", "stoker", "run"], **environment)
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert ours.returncode == plain.returncode == 7


def test_an_error_has_its_own_traceback_and_then_the_report(run):
    source = f"{TRAINS}\ntrain()\nraise KeyError('mine')"
    plain = run(source, launcher=[sys.executable])
    ours = run(source, launcher=[Path(sys.executable).with_name("stoker"), "run"])
    assert ours.returncode == plain.returncode == 1
    traceback, report = ours.stderr.split("Stoker\n  kernels")
    assert traceback == plain.stderr
    assert "optimizer    fused" in report
    assert len(report.splitlines()) < 8
    assert ours.stdout == ""


def test_a_signal_reaches_the_script(tmp_path):
    (tmp_path / "script.py").write_text("import time\nprint('ready', flush=True)\ntime.sleep(100)")
    command = [*STOKER, "run", tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_the_script_may_set_torch_up_and_have_a_sitecustomize_of_its_own(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 'mine'")
    source = """
        import os, sitecustomize
        os.environ["OMP_NUM_THREADS"] = "1"
        import stoker, torch
        torch.randn(64, 64) @ torch.randn(64, 64)
        print(torch.get_num_threads(), sitecustomize.MINE)
    """
    done = run(source, PYTHONPATH=str(tmp_path / "site"))
    assert done.stdout == "1 mine\n", done.stderr
    assert "1 by Stoker" in done.stderr


def test_the_ranks_that_a_script_spawns_have_stoker_too(run):
    source = f"""{TRAINS}
if __name__ == "__main__":
    child = torch.multiprocessing.get_context("spawn").Process(target=train)
    child.start()
    child.join()
"""
    assert run(source).stderr.count("optimizer    fused") == 1


def test_what_cannot_be_run_is_refused(run):
    assert "SCRIPT" in run("", "-m").stderr
    missing = run("", "absent.py")
    assert missing.returncode == 2
    assert "absent.py" in missing.stderr
    isolated = run("", launcher=[sys.executable, "-E", "-m", "stoker", "run"])
    assert isolated.returncode == 1
    assert "stoker.enable()" in isolated.stderr
