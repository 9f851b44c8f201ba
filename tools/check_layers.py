"""Fails if a file includes one from no lower layer, or hooks into torch outside dispatch/."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The folders of src/stoker, lowest first. Those on one layer do not know each other.
LAYERS = [
    {"core"},
    {"hardware", "io"},
    {"kernels"},
    {"allocator"},
    {"dispatch"},
    {"runtime"},
    {"precision", "quant", "profile"},
    {"ops", "optim", "data", "logging"},
    {"checkpoint", "memory"},
    {"distributed"},
    {"engine"},
    {"trainer"},
]
# A public header belongs to the folder of its name, or else to the one given here.
FOLDER_OF_HEADER = {
    "accelerator": "engine",
    "arguments": "core",
    "averages": "optim",
    "checkpoints": "checkpoint",
    "enable": "engine",
    "kernels": "ops",
    "optimizer_options": "core",
    "optimizers": "optim",
    "profiling": "profile",
    "quantization": "quant",
    "report": "core",
    "stoker": "trainer",
    "trees": "core",
    "verify": "engine",
}
PYTHON_HEADER = re.compile(r"pybind11/|Python\.h|torch/python\.h|torch/extension\.h")
# What registers with torch's machinery, replaces it or reaches into it: headers, and then names.
# Autograd's Function and Node, and torch's devices and streams, are open to all.
TORCH_HOOK = re.compile(
    r"""<(?:torch/library|torch/csrc/profiler/.+|torch/csrc/autograd/(?:engine|graph_task|profiler.*)
        |ATen/(?:record_function|SavedTensorHooks|SequenceNumber|autocast_mode)
        |ATen/core/(?:dispatch|boxing)/.+|c10/util/ThreadLocalDebugInfo
        |c10/core/impl/(?!VirtualGuardImpl|alloc_cpu).+)\.h>
    |\b(?:TORCH_LIBRARY\w*|torch::Library|c10::(?:Dispatcher|OperatorHandle)
        |c10::impl::(?!VirtualGuardImpl)\w+|public\ c10::(?:Tensor|Storage)Impl|set_materializer
        |add(?:Global|ThreadLocal)Callback|RecordFunctionGuard|SavedTensorDefaultHooks
        |get_default_engine|set_default_engine_stub|get_current_graph_task\w+
        |Set(?:CPU)?Allocator|globalContext\(\)\.set\w+)\b""",
    re.VERBOSE,
)
# The kernels lie below dispatch/, and name themselves to the profiler through this file.
ALLOWED_HOOKS = {("core/span.cpp", "<ATen/record_function.h>")}


def folder_of(place: Path) -> str:
    return place.parts[0] if len(place.parts) > 1 else FOLDER_OF_HEADER.get(place.stem, place.stem)


def hooks_in(path: Path, place: Path) -> Iterator[str]:
    for hook in sorted(set(TORCH_HOOK.findall(re.sub("//.*", "", path.read_text())))):
        if (place.as_posix(), hook) not in ALLOWED_HOOKS:
            yield f"{place}: uses {hook}, but hooks into torch belong in dispatch/"


def faults(root: Path) -> Iterator[str]:
    rank = {folder: level for level, layer in enumerate(LAYERS) for folder in layer}
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        place = path.relative_to(root)
        folder = folder_of(place)
        if folder not in rank:
            yield f"{place}: {folder}/ is on no layer; add it to LAYERS"
            continue
        if folder != "dispatch":
            yield from hooks_in(path, place)
        for header in re.findall(
            r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE
        ):
            top, _, rest = str(header).partition("/")
            used = folder_of(Path(rest))
            if PYTHON_HEADER.search(header):
                yield f"{place}: includes {header}, but the library must be free of Python"
            elif top == "..":
                yield f"{place}: includes {header}; write the path from stoker/"
            elif top == "stoker" and used != folder and rank.get(used, len(LAYERS)) >= rank[folder]:
                yield f"{place}: includes {header}, which is not on a layer below {folder}/"
            elif header.startswith("stoker/kernels/cpu/") and place.parent != Path("kernels/cpu"):
                yield f"{place}: includes {header}, which is built once per instruction set"


if __name__ == "__main__":
    project = Path(__file__).parents[1]
    found = [fault for top in ("include", "src") for fault in faults(project / top / "stoker")]
    for path in sorted(project.glob("python/bindings/*")):
        found += hooks_in(path, path.relative_to(project))
    sys.exit("\n".join(found) or 0)
