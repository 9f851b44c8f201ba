"""Measuring memory."""

import pytest
import torch
from support import run_python
from torch import nn

import stoker


def mebibytes(count):
    return torch.empty(count * 2**20, dtype=torch.uint8)


def test_a_tracker_gives_peaks_and_changes_by_phase():
    tracker, other = stoker.MemoryTracker("cpu"), stoker.MemoryTracker("cpu")
    tracker.start()
    tracker.phase("empty")
    for _ in range(2):
        with tracker.phase("passing"):
            mebibytes(8)
    other.start()
    stoker.reset_pool_peak()
    tracker.phase("kept")
    kept = mebibytes(3)
    result = tracker.stop()
    base = result["phases"]["empty"]["peak_mb"]
    assert result["phases"]["passing"] == {"peak_mb": base + 8, "delta_mb": 0}
    assert result["phases"]["kept"] == {"peak_mb": base + 3, "delta_mb": kept.numel() / 2**20}
    assert (result["peak_mb"], result["delta_mb"], other.stop()["peak_mb"]) == (
        base + 8,
        3,
        base + 3,
    )
    machine = stoker.detect_memory()
    capacity = machine.container_limit_bytes or machine.ram_bytes
    assert result["utilization_pct"] == pytest.approx(100 * (base + 8) * 2**20 / capacity)
    with pytest.raises(RuntimeError, match=r"call start\(\)"):
        tracker.stop()


def test_tensors_from_before_stokers_first_use_are_counted_once():
    result = run_python("""
        import torch
        weight = torch.nn.Parameter(torch.ones(2**20))
        weight.sum().backward()
        view, dropped = weight.detach()[5:], torch.ones(2**19)
        import stoker
        tracker = stoker.MemoryTracker("cpu")
        tracker.start()
        del dropped
        result = tracker.stop()
        print(round(result["peak_mb"], 1), result["delta_mb"])
    """)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["10.0", "-2.0"]


def test_a_models_bytes_count_tied_weights_once():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100).half(), nn.Linear(8, 100))
    model[2].weight = model[0].weight
    assert stoker.estimate_model_memory(model) == 4 * 800 + 2 * 900 + 4 * 100
