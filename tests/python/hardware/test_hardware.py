"""What Stoker knows of the machine, from made-up /proc trees and stand-in NVIDIA libraries."""

import json
import os

import pytest
import torch
from support import BUILD, run_python

import stoker
from stoker import _C

GIB = 2**30
V2 = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 24 0:27 {top} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
MACHINES = {
    "no cgroups": ("", [], {}, (None, 10 * GIB, None)),
    "v2 with no limits": (
        "0::/a",
        [V2],
        {"a/memory.max": "max", "a/cpu.max": "max 100000"},
        (None, 10 * GIB, None),
    ),
    "v2 with a tighter ancestor": (
        "0::/pod/job",
        [V2],
        {
            "pod/memory.max": 4 * GIB,
            "pod/memory.current": 3 * GIB,
            "pod/memory.stat": f"anon 1\nactive_file 5\ninactive_file {GIB}",
            "pod/cpu.max": "250000 100000",
            "pod/job/memory.max": 8 * GIB,
            "pod/job/cpu.max": "800000 100000",
        },
        (4 * GIB, 2 * GIB, 3),
    ),
    "v1 in a container": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        [V1.format(top="/docker/abc", name=name) for name in ("memory", "cpu,cpuacct")],
        {
            "memory/memory.limit_in_bytes": 2 * GIB,
            "memory/memory.usage_in_bytes": GIB // 2,
            "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        },
        (2 * GIB, 3 * GIB // 2, 1),
    ),
    "hybrid": (
        "5:cpuset:/other\n4:memory:/a/b\n0::/",
        [V2.replace("cgroup rw", "cgroup/unified rw"), V1.format(top="/", name="memory")],
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/a/b/memory.limit_in_bytes": 12 * GIB,
        },
        (12 * GIB, 10 * GIB, None),
    ),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_limits_are_read_from_either_version_of_cgroups(machine, tmp_path):
    groups, mounts, files, expected = MACHINES[machine]
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {
        "proc/meminfo": f"MemTotal: {16 * 2**20} kB\nMemFree: 1 kB\nMemAvailable: {10 * 2**20} kB",
        "proc/self/cgroup": groups,
        "proc/self/mountinfo": "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda rw", *mounts]),
    }
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert _C.read_limits(tmp_path) == (16 * GIB, *expected)


def test_this_machine(capsys):
    profile = stoker.detect_memory()
    assert profile.ram_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < profile.available_ram_bytes <= (profile.container_limit_bytes or profile.ram_bytes)
    assert 1 <= profile.cores <= len(os.sched_getaffinity(0))
    assert (profile.device is not None) == torch.accelerator.is_available()
    profile.print_info()
    assert f"RAM: {stoker.format_bytes(profile.ram_bytes)}" in capsys.readouterr().out


ASK = """
    import json, stoker

    def answer(function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    tflops = [answer(stoker.get_tflops, i, top) for i in range(-1, 4) for top in (False, True)]
    print(json.dumps([tflops, [stoker.get_gpu_stats(index) for index in range(4)]]))
"""


def ask_with(*libraries, **environment):
    folders = [str(BUILD / "tests/cpp/stand_ins" / name) for name in libraries]
    result = run_python(ASK, LD_LIBRARY_PATH=os.pathsep.join(folders), **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_gpus_are_matched_by_uuid_through_the_real_loading_code():
    tflops, stats = ask_with("cuda", "nvidia-ml")
    assert tflops[2:6] == [pytest.approx(30), pytest.approx(40), pytest.approx(1.792), None]
    assert tflops[0].startswith("ValueError: there is no GPU -1")
    assert tflops[6].startswith("RuntimeError: NVML does not know GPU 2")
    assert tflops[8].startswith("ValueError: there is no GPU 3: CUDA finds 3")
    assert stats[0].splitlines() == [
        "CUDA available: yes",
        "Name: Stand-in card",
        "Index: 0",
        "CUDA version: 12.8",
        "Total VRAM: 16.00 GiB",
        "Used VRAM: 4.00 GiB",
        "Free VRAM: 12.00 GiB",
    ]
    assert "Stand-in slice" in stats[1]
    assert "there is no GPU 3" in stats[3]


def test_without_cuda():
    tflops, stats = ask_with(CUDA_VISIBLE_DEVICES="")
    assert tflops[2:] == [None] * 8
    assert tflops[0].startswith("ValueError")
    assert stats[0].startswith("CUDA available: no")
