"""Runs clang-tidy on each source file of a build, once, in the batches that the build makes."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("only", nargs="*", help="check only batches with one of these in a path")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    commands = json.loads((arguments.build / "compile_commands.json").read_text())
    for command in commands:
        # Clang cannot read GCC's precompiled headers, and they would hide a missing include.
        command["command"] = re.sub(r" -include precompiled/\S+", "", command["command"])
    # Kernels are compiled once per instruction set. The last and widest build is the one checked.
    by_file = {command["file"]: command for command in commands}
    ours = [file for file in by_file if not Path(file).is_relative_to(arguments.build.resolve())]
    ours = [file for file in ours if file.endswith(".cpp")]
    parts = arguments.only or [""]
    files = [file for file in ours if any(part in by_file[file]["command"] for part in parts)]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        (Path(folder) / "compile_commands.json").write_text(json.dumps(list(by_file.values())))

        def passes(file: str) -> bool:
            command = ["clang-tidy", "--quiet", "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        failures = list(pool.map(passes, files)).count(False)
    print(f"clang-tidy: {len(files)} batches checked, {failures} with findings")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
