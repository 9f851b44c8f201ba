"""What can be known of the GPU path without a GPU."""

import ctypes
import os
import re
import struct

import pytest
from support import BUILD, ROOT, run_python

HAS_KERNELS = "stoker_cuda" in (BUILD / "build.ninja").read_text()
needs_nvcc = pytest.mark.skipif(not HAS_KERNELS, reason="built without nvcc; CI's build has it")


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["test_update.py", "test_ops.py", "test_step.py", "test_memory.py", "test_heads.py"]
)
def test_the_devices_tests_pass_on_the_stand_in(file):
    arguments = ["-q", "-p", "stand_in_gpu", f"tests/device/{file}"]
    result = run_python(
        f"import pytest, sys; sys.exit(pytest.main({arguments}))",
        cwd=ROOT,
        PYTHONPATH=str(ROOT / "tests/device"),
        STOKER_STAND_IN=str(BUILD / "tests/cpp/libstand_in_gpu.so"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@needs_nvcc
def test_the_library_has_machine_code_for_ampere_and_hopper():
    library = (BUILD / "src/libstoker.so").read_bytes()
    architectures = set()
    for fat_binary in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", library):
        at = fat_binary.end() + 8
        end = at + struct.unpack_from("<Q", library, fat_binary.end())[0]
        while at < end:
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", library, at)
            architectures |= {architecture} if kind == 2 else set()  # 1 is PTX.
            at += header + size
    assert architectures >= {80, 90}


@needs_nvcc
def test_the_library_for_nccl_links_to_torchs():
    assert ctypes.CDLL(BUILD / "src/libstoker_nccl.so", os.RTLD_NOW).stoker_offer_nccl


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_cpp_program_gets_torchs_cuda_library_where_there_is_a_driver(has_driver):
    source = f"""
        import ctypes, importlib.util, pathlib
        ctypes.CDLL("{BUILD}/src/libstoker.so")
        torch = pathlib.Path(importlib.util.find_spec("torch").origin).parent
        is_loaded = "libtorch_cuda.so" in open("/proc/self/maps").read()
        has_driver = "libcuda.so" in open("/proc/self/maps").read()
        assert is_loaded == (has_driver and (torch / "lib/libtorch_cuda.so").exists())
        print(has_driver)
    """
    path = str(BUILD / "tests/cpp/stand_ins/cuda") if has_driver else ""
    result = run_python(source, LD_LIBRARY_PATH=path)
    assert result.returncode == 0, result.stderr
    assert not has_driver or "True" in result.stdout
