"""What can be known of the GPU path without a GPU."""

import ctypes
import os
import re
import struct
import subprocess

import pytest
from support import BUILD, ROOT, run_python

HAS_KERNELS = "stoker_cuda" in (BUILD / "build.ninja").read_text()
ON_STAND_IN = sorted({path.name for path in ROOT.glob("tests/device/test_*.py")} - {"test_cuda.py"})
needs_nvcc = pytest.mark.skipif(not HAS_KERNELS, reason="built without nvcc; CI's build has it")


@pytest.mark.slow
@pytest.mark.parametrize("file", ON_STAND_IN)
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
def test_the_library_has_machine_code_from_turing_to_blackwell():
    library = (BUILD / "src/libstoker.so").read_bytes()
    architectures = set()
    for fat_binary in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", library):
        at = fat_binary.end() + 8
        end = at + struct.unpack_from("<Q", library, fat_binary.end())[0]
        while at < end:
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", library, at)
            architectures |= {architecture} if kind == 2 else set()  # 1 is PTX.
            at += header + size
    nvcc = re.search(r"CMAKE_CUDA_COMPILER:\w+=(.+)", (BUILD / "CMakeCache.txt").read_text())[1]
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True)
    assert architectures == {
        each for each in (75, 80, 90, 100, 120) if f"sm_{each}" in known.stdout
    }


@pytest.mark.parametrize(
    ("nvcc", "torch_cuda", "why_not"),
    [
        ("13.0", "'12.8'", "too new"),
        ("12.4", "'13.0'", ""),
        ("13.2", "'13.0'", ""),
        ("13.0", "None", ""),
        ("12.1", "'12.1'", "too old"),
    ],
)
def test_nvcc_is_checked_against_torchs_cuda(nvcc, torch_cuda, why_not, tmp_path):
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = {torch_cuda}\n")
    (tmp_path / "check.cmake").write_text(f"""
        include("{ROOT}/cmake/StokerCuda.cmake")
        set(STOKER_TORCH_ROOT "{tmp_path}")
        set(stoker_why_no_nvcc "too old")
        stoker_check_nvcc({nvcc})
        message("${{stoker_why_no_nvcc}}")
    """)
    command = ["cmake", "-P", tmp_path / "check.cmake"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr.strip()
    assert why_not in said
    assert bool(said) == bool(why_not)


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
