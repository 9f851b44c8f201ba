"""The short form of `make test-kill-hosts`."""

import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_each_job_ends_as_the_unbroken_run_on_two_ranks():
    command = [sys.executable, ROOT / "tools/kill_hosts.py", "--kills", "2", "--ranks", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("the same, bit for bit") == 4
