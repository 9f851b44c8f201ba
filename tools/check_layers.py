"""Fails if a file of the library includes one that is not on a layer below it."""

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
    "kernels": "ops",
    "optimizers": "optim",
    "profiling": "profile",
    "quantization": "quant",
    "report": "core",
    "stoker": "trainer",
    "trees": "core",
}
PYTHON_HEADER = re.compile(r"pybind11/|Python\.h|torch/python\.h|torch/extension\.h")


def folder_of(place: Path) -> str:
    return place.parts[0] if len(place.parts) > 1 else FOLDER_OF_HEADER.get(place.stem, place.stem)


def faults(root: Path) -> Iterator[str]:
    rank = {folder: level for level, layer in enumerate(LAYERS) for folder in layer}
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        place = path.relative_to(root)
        folder = folder_of(place)
        if folder not in rank:
            yield f"{place}: {folder}/ is on no layer; add it to LAYERS"
            continue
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
    roots = [Path(__file__).parents[1] / top / "stoker" for top in ("include", "src")]
    sys.exit("\n".join(fault for root in roots for fault in faults(root)) or 0)
