"""Keeps a whole checkpoint in a Transformers run's folder at every moment.

Transformers writes `checkpoint-N` in place, and its `trainer_state.json` last. A marker lies beside
the folder meanwhile, and only a marked folder without that JSON is Stoker's to remove.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch

STOKERS_FILE = "stoker_state.pt"
_DRAFT = f".{STOKERS_FILE}.stoker-partial"
_LAST_FILE = "trainer_state.json"
_JIT_FILE = "checkpoint-is-incomplete.txt"  # A just-in-time save writes this before the marker.
_NAME = re.compile(r"checkpoint-(\d+)")
# Left from another save, these would be taken for parts of this one.
_OF_ONE_SAVE = re.compile(
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|(adapter_config|trainer_state)\.json|checkpoint-is-incomplete\.txt|\.?stoker_state\.pt.*"
)
# These are small, and tell one run's save of a step from another's.
_DIGESTED = ("rng_state.pth", "rng_state_0.pth", "scheduler.pt", "training_args.bin")


def is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / _LAST_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _beside(folder: Path, role: str) -> Path:
    """Transformers neither resumes from such a name nor uploads it."""
    return folder.with_name(f"_{folder.name}.stoker-{role}")


def _marker(folder: Path) -> Path:
    """It lists the entries that were there before the save, and are not to be removed."""
    return _beside(folder, "saving")


def _replaced(folder: Path) -> Path:
    """Where it waits while the same step is saved again."""
    return _beside(folder.resolve(), "replaced")


def _mentioned_in(run: Path) -> list[Path]:
    names = {match[0] for path in run.glob("*") if (match := _NAME.search(path.name))}
    return [run / name for name in sorted(names, key=lambda name: int(name.split("-")[1]))]


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first, whole or not."""
    return [each for each in _mentioned_in(run) if each.is_dir() or _replaced(each).is_dir()]


def _is_unfinished(folder: Path) -> bool:
    if not folder.is_dir() or is_whole(folder):
        return False
    return _marker(folder).exists() or all(each.name == _JIT_FILE for each in folder.iterdir())


def is_cut_short(folder: Path) -> bool:
    return _is_unfinished(folder) and not is_whole(_replaced(folder))


def repair(run: Path) -> None:
    """Removes Stoker's unfinished saves, which rotation would keep in place of whole ones."""
    for folder in _mentioned_in(run):
        if _is_unfinished(folder):
            _remove_save(folder)
        if not folder.exists() and is_whole(_replaced(folder)):
            _replaced(folder).rename(folder.resolve())
        if not _is_unfinished(folder):
            finish_save(folder)


def _remove_save(folder: Path) -> None:
    kept = json.loads(_marker(folder).read_bytes()) if _marker(folder).exists() else []
    for path in folder.iterdir():
        if path.name not in kept:
            shutil.rmtree(path) if _is_real_folder(path) else path.unlink()
    is_needed_by_link = folder.is_symlink() and not is_whole(_replaced(folder))
    if not any(folder.iterdir()) and not is_needed_by_link:
        folder.resolve().rmdir()


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _mark(folder: Path, kept: list[str]) -> None:
    draft = _beside(folder, "partial")
    draft.write_text(json.dumps(kept))
    draft.replace(_marker(folder))


def _lasting_entries(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if not _OF_ONE_SAVE.fullmatch(path.name)]


def begin_save(folder: Path) -> None:
    if is_whole(folder):
        finish_save(folder)
        folder.resolve().rename(_replaced(folder))
    folder.resolve().mkdir(parents=True, exist_ok=True)
    if not _marker(folder).exists():
        _mark(folder, [path.name for path in _lasting_entries(folder)])


def finish_save(folder: Path) -> None:
    if _replaced(folder).exists() and is_whole(folder):
        _carry_over(_lasting_entries(_replaced(folder)), folder)
        shutil.rmtree(_replaced(folder))
    _marker(folder).unlink(missing_ok=True)


def _carry_over(entries: list[Path], folder: Path) -> None:
    """Those that it lacks, as a save in place would have left them."""
    for entry in entries:
        if not (target := folder / entry.name).exists():
            entry.rename(target)
        elif _is_real_folder(entry) and target.is_dir():
            _carry_over(list(entry.iterdir()), target)


def give_up(folder: Path) -> None:
    """For one that Transformers is about to delete, in any order. It leaves a link alone."""
    if _is_real_folder(folder):
        _mark(folder, kept=[])
        (folder / _LAST_FILE).unlink(missing_ok=True)


def _digest(folder: Path) -> str:
    paths = (folder / name for name in _DIGESTED)
    return hashlib.sha256(b"".join(it.read_bytes() for it in paths if it.exists())).hexdigest()


def write(folder: Path, state: dict[str, Any]) -> None:
    torch.save(state | {"digest": _digest(folder)}, folder / _DRAFT)
    (folder / _DRAFT).replace(folder / STOKERS_FILE)


def read(folder: Path) -> dict[str, Any] | None:
    """Nothing, if a run without Stoker has saved over the checkpoint since."""
    if not (path := folder / STOKERS_FILE).exists():
        return None
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    return state if state.get("digest") == _digest(folder) else None
