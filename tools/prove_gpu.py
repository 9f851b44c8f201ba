"""Runs all that can show Stoker to work on this machine's GPU, and ends with a table.

A part that fails, or outlasts its limit, does not stop the others.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
BENCHMARK = "benchmark"
OFFLINE = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}

PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q --tb=short -p no:cacheprovider"
KERNELS = "tests/device/test_update.py tests/device/test_ops.py tests/device/test_heads.py"
# One test or more of each kernel. Without torch's cache, each tensor has bounds of its own.
SANITIZER = (
    "PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no "
    f"--kernel-name kns=stoker --tool {{}} {PYTEST} {KERNELS} tests/device/test_scripts.py -k "
    "'any_address or narrow_weights or special_values or any_shape or are_read or clipping_has'"
)
PARTS = {
    "defaults": f"{PYTEST} tests/device/test_defaults.py tests/device/test_cuda.py",
    "kernels": f"{PYTEST} {KERNELS} tests/device/test_step.py",
    "compiled": f"{PYTEST} tests/device/test_compiled.py",
    "examples": f"{PYTEST} tests/python/project/test_examples.py -k 'not swa[2]'",
    "hosts": f"{PYTEST} tests/device/test_scripts.py",
    "ranks": f"{PYTEST} tests/device/test_ranks.py",
    "kill": f"{PYTHON} tools/kill_test.py --kills 5",
    "kill-hosts": f"{PYTHON} tools/kill_hosts.py --gpu --ranks 1 --kills 3 "
    "--hosts transformers lightning",
    "budget": f"{PYTEST} tests/device/test_memory.py",
    "memcheck": SANITIZER.format("memcheck"),
    "racecheck": SANITIZER.format("racecheck"),
    BENCHMARK: f"{PYTHON} benchmarks/gpu.py",
}


class Outcome(NamedTuple):
    part: str
    verdict: str
    seconds: float
    output: str


def run_part(part: str, command: str, limit: float, logs: Path) -> Outcome:
    start, log = time.monotonic(), logs / f"{part}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=ROOT,
            env=os.environ | OFFLINE,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        verdict = "FAILED" if process.wait(limit) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "TOO SLOW"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    outcome = Outcome(part, verdict, time.monotonic() - start, log.read_text(errors="replace"))
    shown = outcome.output if verdict != "passed" or part == BENCHMARK else ""
    print(f"{part}: {verdict}\n{shown}".rstrip(), flush=True)
    return outcome


def table_of(outcomes: Sequence[Outcome]) -> str:
    rows = [f"{'part':<12}{'outcome':<10}{'seconds':>7}  last line"]
    for part, verdict, seconds, output in outcomes:
        last_line = output.strip().rpartition("\n")[2].strip("= ")
        rows.append(f"{part:<12}{verdict:<10}{seconds:>7.0f}  {last_line[:160]}")
    return "\n".join(rows)


def main(argv: Sequence[str] | None = None, parts: Mapping[str, str] = PARTS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(parts)}")
    parser.add_argument("--jobs", type=int, default=1, help="parts at once; the benchmark is alone")
    parser.add_argument("--limit", type=float, default=600, help="seconds for each part")
    parser.add_argument("--logs", type=Path, default=ROOT / "build-gpu/logs")
    run = parser.parse_args(argv)
    if unknown := [part for part in run.parts if part not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(parts)}")
    run.logs.mkdir(parents=True, exist_ok=True)

    def outcome_of(part: str) -> Outcome:
        return run_part(part, parts[part], run.limit, run.logs)

    chosen = [part for part in parts if part in (run.parts or parts)]
    with ThreadPoolExecutor(run.jobs) as pool:
        outcomes = list(pool.map(outcome_of, [part for part in chosen if part != BENCHMARK]))
    if BENCHMARK in chosen:
        outcomes.append(outcome_of(BENCHMARK))
    print(f"\nThe logs are in {run.logs}.\n\n{table_of(outcomes)}")
    sys.exit(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
