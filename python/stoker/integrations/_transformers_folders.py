"""Keeps a whole checkpoint in a Transformers run's folder at every moment.

Transformers writes `checkpoint-N` in place, and its `trainer_state.json` last. Stoker's file goes
in first, so a folder is whole once that JSON is.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch

STOKERS_FILE = "stoker_state.pt"
_DRAFT = f".{STOKERS_FILE}.stoker-partial"
_LAST_FILE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-(\d+)")


def is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / _LAST_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _replaced(folder: Path) -> Path:
    """Where it waits while the same step is saved again. Transformers does not look there."""
    return folder.with_name(f".{folder.name}.stoker-replaced")


def _is_stokers(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    return STOKERS_FILE in names or names <= {_DRAFT}


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first, whole or not."""
    names = {match[0] for path in run.glob("*/") if (match := _NAME.search(path.name))}
    folders = (run / name for name in sorted(names, key=lambda name: int(name.split("-")[1])))
    return [folder for folder in folders if folder.is_dir() or _replaced(folder).is_dir()]


def is_cut_short(folder: Path) -> bool:
    is_checkpoint = _NAME.fullmatch(folder.name) and folder.is_dir()
    return bool(is_checkpoint) and not is_whole(folder) and not is_whole(_replaced(folder))


def repair(run: Path) -> None:
    """Removes Stoker's unfinished saves, which rotation would keep in place of whole ones."""
    for folder in checkpoints_in(run):
        if folder.is_dir() and not is_whole(folder) and _is_stokers(folder):
            _remove(folder)
        if not folder.exists() and is_whole(_replaced(folder)):
            _replaced(folder).rename(folder)
        finish_save(folder)


def _remove(folder: Path) -> None:
    """Stoker's file goes last, so that a removal that is cut short is taken up again."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == STOKERS_FILE):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    folder.rmdir()


def begin_save(folder: Path) -> None:
    if is_whole(folder):
        finish_save(folder)
        folder.rename(_replaced(folder))
    folder.mkdir(parents=True, exist_ok=True)


def finish_save(folder: Path) -> None:
    if _replaced(folder).exists() and is_whole(folder):
        shutil.rmtree(_replaced(folder))


def give_up(folder: Path) -> None:
    """For one that Transformers is about to delete, in any order."""
    (folder / _LAST_FILE).unlink(missing_ok=True)


def write(folder: Path, state: dict[str, Any]) -> None:
    torch.save(state, folder / _DRAFT)
    (folder / _DRAFT).replace(folder / STOKERS_FILE)


def read(folder: Path) -> dict[str, Any] | None:
    path = folder / STOKERS_FILE
    return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
