"""The parts of the benchmarks that a smoke test cannot judge."""

import pytest
from support import ROOT

BENCHMARKS = str(ROOT / "benchmarks")


@pytest.mark.parametrize(
    ("tasks", "threads", "expected"),
    [
        ([1] * 8, 4, 2),
        ([1] * 9, 4, 3),
        ([1, 1], 64, 1),
        ([5, 1, 1, 1, 1, 1], 2, 5),  # The second thread takes the rest of the first one's share.
        ([1, 1, 5, 1, 1, 1], 2, 7),
    ],
)
def test_a_projection_schedules_tasks_as_threads_take_them(tasks, threads, expected, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from cores import FORK_AND_JOIN, makespan

    assert makespan(tasks, threads) == expected + FORK_AND_JOIN
