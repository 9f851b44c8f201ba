"""The pool as a program sees it. tests/cpp has the allocator's own tests."""

import gc
import resource
from pathlib import Path

import pytest
import torch
from support import accelerate, run_python, small_mlp

import stoker

MIB = 2**20


@pytest.fixture(autouse=True)
def _installed():
    accelerate(small_mlp())


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_bytes_are_counted_exactly():
    gc.collect()
    stoker.reset_pool_peak()
    start = stoker.pool_stats().live_bytes
    kept = [torch.empty(size, dtype=torch.uint8) for size in (0, 1, 100, 5 * MIB + 3)]
    assert stoker.pool_stats().live_bytes - start == 5 * MIB + 104
    del kept
    assert stoker.pool_stats()[:2] == (start, start + 5 * MIB + 104)


def test_pages_are_kept_until_the_cache_is_emptied():
    stoker.empty_cache()
    before = resident_bytes()
    torch.ones(200 * MIB, dtype=torch.uint8)
    assert resident_bytes() - before > 150 * MIB
    stoker.empty_cache()
    assert resident_bytes() - before < 20 * MIB


def test_a_request_that_cannot_be_met_is_an_error_and_does_no_harm():
    with pytest.raises(torch.OutOfMemoryError, match="CPU out of memory"):
        torch.empty(2**60, dtype=torch.uint8)
    assert torch.ones(MIB).sum() == MIB


def test_forked_loader_workers_allocate_while_the_parents_threads_do():
    result = run_python("""
        import threading, stoker, torch
        stoker.EMA(torch.nn.Linear(1, 1))
        data = torch.arange(64.0)[:, None].repeat(1, 20_000)
        done = threading.Event()

        def churn():
            while not done.is_set():
                torch.empty(50_000)

        thread = threading.Thread(target=churn)
        thread.start()
        loader = torch.utils.data.DataLoader(
            data, 8, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        try:
            for _ in range(5):
                assert torch.equal(torch.cat(list(loader)), data)
        finally:
            done.set()
    """)
    assert result.returncode == 0, result.stderr


def test_a_forked_child_has_threads_of_its_own_and_growing_tensors_fit_under_ulimit():
    result = run_python("""
        import os, resource, signal, stoker, torch
        torch.set_num_threads(2)
        model = torch.nn.Linear(1, 1)
        accelerator = stoker.Accelerator(model, torch.optim.SGD(model.parameters()), device="cpu")

        def work():
            with accelerator.scope():
                assert torch.nn.functional.silu(torch.zeros(200_000)).sum() == 0

        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
        for mebibytes in range(100, 400, 10):
            torch.empty(mebibytes * 2**20, dtype=torch.uint8)

        work()
        if os.fork() == 0:
            signal.alarm(60)
            work()
            os._exit(torch.get_num_threads() - 2)
        assert os.wait()[1] == 0
        work()
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_it_is_installed_at_first_use_and_can_be_turned_off():
    source = """
        import stoker, torch
        early = torch.ones(1000)
        assert stoker.pool_stats().live_bytes == 0
        model = torch.nn.Linear(1, 1)
        accelerator = stoker.Accelerator(model, torch.optim.SGD(model.parameters()), device="cpu")
        late = torch.ones(1000)
        del early
        live, _, held = stoker.pool_stats()
        print(live, held > 0, accelerator.report().features["memory pool"][:3])
    """
    for setting, expected in [("1", "4000 True on;\n"), ("0", "4000 False off\n")]:
        result = run_python(source, STOKER_POOL=setting)
        assert (result.returncode, result.stdout) == (0, expected), result.stderr
