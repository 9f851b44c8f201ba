import json
import time

import pytest
import torch
from support import accelerate, classify, labelled, small_mlp
from torch.utils.data import DataLoader, Dataset

import stoker
from stoker.profiler.trace import profile_training


def names_in(path):
    events = json.loads(path.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert all(event["dur"] >= 0 and {"ts", "pid", "tid"} <= event.keys() for event in spans)
    return [event["name"] for event in spans]


def steps_in(path):
    return sorted(name for name in names_in(path) if name.startswith("ProfilerStep#"))


def test_benchmark_warms_up_and_then_times_each_call():
    pauses = iter([0.3, 0.3, 0.01, 0.03, 0.02])
    result = stoker.benchmark(lambda: time.sleep(next(pauses)), 8, n_runs=3, n_warmup=2)
    assert next(pauses, None) is None
    assert 10 <= result.min_ms <= result.median_ms <= result.max_ms
    times = torch.tensor([result.min_ms, result.median_ms, result.max_ms], dtype=torch.float64)
    assert result.mean_ms == pytest.approx(times.mean().item())
    assert result.std_ms == pytest.approx(times.std().item())
    assert result.throughput == pytest.approx(8000 / result.mean_ms)


def test_compare_speedup_is_for_each_sample(capsys):
    small, large = (stoker.benchmark(lambda: time.sleep(0.001), size, 3) for size in (2, 8))
    speedup = stoker.compare_speedup(small, large)
    assert speedup == pytest.approx(4 * small.median_ms / large.median_ms)
    table = capsys.readouterr().out
    assert f"Speed-up: {speedup:.2f}x" in table
    assert f"{small.median_ms:14.3f}{large.median_ms:14.3f}" in table


def test_bad_arguments_and_errors_of_the_function():
    with pytest.raises(ValueError, match=r"n_runs.*0"):
        stoker.benchmark(lambda: None, 1, n_runs=0)
    with pytest.raises(ValueError, match=r"batch_size.*-1"):
        stoker.benchmark(lambda: None, -1)
    with pytest.raises(ZeroDivisionError):
        stoker.benchmark(lambda: 1 / 0, 1)


@pytest.mark.parametrize(
    ("made", "warmup", "recorded"), [(9, 0, 4), (4, 0, 4), (3, 0, 3), (5, 2, 3)]
)
def test_the_trace_has_the_steps_with_their_phases_and_kernels(made, warmup, recorded, tmp_path):
    accelerator, path = accelerate(small_mlp(), loader=labelled(made)), tmp_path / "new/trace.json"
    with profile_training(4, path, warmup) as trace:
        for batch in accelerator.dataloader:
            accelerator.step(batch, classify)
            trace.step()
    assert steps_in(path) == [f"ProfilerStep#{number}" for number in range(recorded)]
    assert trace.steps == recorded
    names = names_in(path)
    for name in ("forward", "backward", "update"):
        assert names.count(f"stoker::{name}") == recorded
    assert names.count("stoker::kernels::FusedUpdate") >= recorded
    assert {"stoker::wait_for_data", "stoker::kernels::CrossEntropy", "aten::linear"} <= set(names)
    assert [file.name for file in path.parent.iterdir()] == ["trace.json"]


class Slow(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, _):
        time.sleep(0.05)
        return torch.ones(12), 0


@pytest.mark.parametrize("wrapped", [True, False])
def test_waiting_for_data_is_shown_once(wrapped, tmp_path, capsys):
    loader = DataLoader(Slow())
    accelerator = accelerate(small_mlp(), loader=loader, num_workers=0)
    start = time.perf_counter()
    with profile_training(output_path=tmp_path / "trace.json") as trace:
        for batch in accelerator.dataloader if wrapped else loader:
            accelerator.step(batch, classify)
            trace.step()
        elapsed_ms = 1000 * (time.perf_counter() - start)
    assert 150 <= trace.phases()["wait_for_data"] <= sum(trace.phases().values()) <= elapsed_ms
    trace.print_top(2)
    summary, ops = capsys.readouterr().out.split("less what it calls\n")
    assert summary.startswith("3 steps")
    assert "wait_for_data" in summary
    assert len(ops.splitlines()) == 2


def test_an_error_in_the_loop_still_leaves_a_trace_and_frees_the_profiler(tmp_path):
    def failing_loop():
        with profile_training(5, tmp_path / "trace.json") as trace:
            trace.step()
            raise KeyError

    for _ in range(2):
        with pytest.raises(KeyError):
            failing_loop()
        assert steps_in(tmp_path / "trace.json") == ["ProfilerStep#0"]


def test_what_cannot_work_is_refused_before_the_loop(tmp_path):
    (tmp_path / "file").touch()
    for arguments, error, text in (
        ((0, tmp_path / "trace.json"), ValueError, "active_steps"),
        ((1, tmp_path), ValueError, "must name a file"),
        ((1, tmp_path / "file/trace.json"), OSError, "file"),
    ):
        with pytest.raises(error, match=text), profile_training(*arguments):
            pytest.fail("it was entered")
    outer, inner = (profile_training(1, tmp_path / name) for name in "ab")
    with outer, pytest.raises(RuntimeError, match="another profiler"), inner:
        pytest.fail("it was entered")
