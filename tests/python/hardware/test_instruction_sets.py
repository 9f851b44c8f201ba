"""Which features the kernels use, and what the report says of them."""

from pathlib import Path

import pytest
from support import HELPERS, accelerate, run_python
from torch import nn

import stoker

FLAGS = set(Path("/proc/cpuinfo").read_text().split())


def features(**options):
    return accelerate(nn.Linear(1024, 1024), **options).report().features


def test_the_report_names_the_tile_and_auto_takes_bf16(tile):
    assert features()["kernels"] == tile
    assert features(dtype="auto")["precision"] == "bf16, with fp32 weights"


def test_vectors_alone_emulate_bf16(variant):
    assert features()["kernels"] == variant
    assert "emulated" in features(dtype="bf16")["precision"]


@pytest.mark.parametrize("name", ["amx", "avx512_bf16"])
def test_a_feature_is_pinned_only_where_the_cpu_has_it(name):
    result = run_python("import stoker; print(stoker._C.system_info())", STOKER_CPU=name)
    assert result.returncode == (name not in stoker.cpu_variants()), result.stderr
    if name in stoker.cpu_variants():
        assert f" {name}\n" in result.stdout, result.stderr
    else:
        assert f"cannot run the {name} kernels" in result.stderr or "refused AMX" in result.stderr


@pytest.mark.parametrize("name", ["", "amx+", "avx2+software", "avx2 software_amx"])
def test_an_unknown_feature_is_refused(name):
    with pytest.raises(ValueError, match="the variant must be amx, avx512_bf16"):
        stoker.pin_cpu_variant(name)


def test_a_process_that_is_refused_amx_steps_down_and_says_so():
    """Linux refuses it while any thread has a signal stack too small for the tile registers."""
    source = """
        import ctypes

        libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(6000)
        libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)

        import torch
        from support import assert_near, routed

        a = torch.randn(80, 80).bfloat16()
        with routed("mm") as accelerator:
            ours = a @ a
        assert_near(ours, a.double() @ a.double(), 2**-8)
        print(accelerator.report().features["kernels"])
        arch_prctl, request_permission, tile_data = 158, 0x1023, 18
        print(libc.syscall(arch_prctl, request_permission, tile_data) == 0)
    """
    result = run_python(source, cwd=HELPERS, STOKER_CPU="")
    assert result.returncode == 0, result.stderr
    kernels, is_granted = result.stdout.splitlines()
    is_refused = "amx_bf16" in FLAGS and is_granted == "False"
    assert kernels.startswith("avx512 (this process was refused AMX: ") == is_refused
    assert (kernels == "amx") == (is_granted == "True")


def test_the_check_of_the_tiles_leaves_no_threads_for_a_fork_to_wait_for():
    source = """
        import os, signal, torch
        from support import accelerate

        torch.set_num_threads(2)
        accelerate(torch.nn.Linear(4, 4)).report()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(torch.ones(1 << 20).sum() != 1 << 20))
        assert os.wait()[1] == 0
    """
    result = run_python(source, cwd=HELPERS, STOKER_CPU="software_amx")
    assert result.returncode == 0, result.stderr
