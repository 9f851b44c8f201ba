"""Ties a build to one series of torch, such as 2.16, since each has its own C++ interface.

As a scikit-build-core plugin, it builds against the torch that is already installed, asks for one
only if there is none, and pins the wheel to its series. As a script, it prints that torch's folder.
"""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ANY_SUPPORTED = "torch>=2.11"
# For stoker.tree and for YAML files. Nothing else imports them.
OTHER_DEPENDENCIES = ["optree>=0.14", "PyYAML>=6"]
_PRINT_FOLDER = (
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
)


def find_torch() -> Path | None:
    """The torch of the environment that is being installed into, or else the build's own."""
    # pip isolates a build by setting these two variables.
    isolation = {"PYTHONPATH", "PYTHONNOUSERSITE"}
    outside = {name: value for name, value in os.environ.items() if name not in isolation}
    for environment in (outside, dict(os.environ)):
        command = [sys.executable, "-c", _PRINT_FOLDER]
        found = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        if found.returncode == 0:
            return Path(found.stdout.strip())
    return None


def requirement(version: str) -> str:
    """Any patch release will do for a release. A nightly's interface may change the next day."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?", version)
    return f"torch=={release[1]}.*" if release else f"torch=={version}"


class Plugin:
    """The provider of the project's `dependencies`."""

    state = "wheel"

    def build_state(self, state: str) -> None:
        self.state = state

    def get_requires_for_dynamic_metadata(self, _settings: Mapping[str, Any]) -> list[str]:
        return [] if find_torch() else [ANY_SUPPORTED]

    def dynamic_wheel(self, _settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}

    def dynamic_metadata(
        self, _settings: Mapping[str, Any], _project: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        folder = None if self.state == "sdist" else find_torch()
        text = (folder / "version.py").read_text() if folder else ""
        version = re.search(r"__version__ = .([^+'\"]+)", text)
        torch = requirement(version[1]) if version else ANY_SUPPORTED
        return {"dependencies": [torch, *OTHER_DEPENDENCIES]}


if __name__ == "__main__":
    print(find_torch() or sys.exit(f"Stoker builds against torch; install '{ANY_SUPPORTED}' first"))
