"""Python imports this as it starts, under `stoker run` and in any Python that the script starts.

It must import neither torch nor Stoker before the script does, and that Python may be an old one.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _AfterImport:
    """Calls `_enable` when the first import of torch, or of Stoker, which imports it, is over."""

    is_within = False

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self.is_within or name not in ("torch", "stoker"):
            return None
        self.is_within = True
        try:
            spec = find_spec(name)
        finally:
            self.is_within = False
        if spec and spec.loader:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            sys.meta_path.remove(self)
            loader.exec_module(module)
            _enable()

        loader.exec_module = exec_module


def _enable() -> None:
    import stoker

    atexit.register(_report, stoker.enable())


def _report(enabled: Any) -> None:
    """Of the script's children, only those that have trained have anything to say."""
    report = enabled.report()
    if _launched == str(os.getpid()) or "optimizer_step" in report.ops:
        lines = (f"  {name:13}{state}" for name, state in report.features.items())
        print("Stoker", *lines, sep="\n", file=sys.stderr)


def _run_the_one_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(module)


sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
_launched, _, _prefix = os.environ.get("STOKER_RUN", "").partition(":")
if _prefix == sys.prefix:  # Another environment may have another torch, or no Stoker.
    sys.meta_path.insert(0, _AfterImport())
_run_the_one_this_hides()
