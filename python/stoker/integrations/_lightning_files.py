"""Keeps a whole checkpoint under each of a Lightning run's names at every moment.

Lightning writes to the system's temporary folder, from which a move to another disk is a copy. It
also deletes the file that `last.ckpt` links to before it replaces the link.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from stoker.integrations._resuming import overridden


def protect(trainer: Any, lightning: Any, stack: ExitStack) -> None:
    """Until `stack` is closed."""
    writer = trainer.strategy.checkpoint_io
    writer = getattr(writer, "checkpoint_io", writer)  # That of an AsyncCheckpointIO.
    if type(writer) is lightning.plugins.TorchCheckpointIO:
        save = partial(_save, writer.save_checkpoint)
        stack.enter_context(overridden(writer, save_checkpoint=save))
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_last", None) == "link":
            remove = partial(_remove, callback._remove_checkpoint, callback)
            stack.enter_context(
                overridden(callback, _link_checkpoint=_link, _remove_checkpoint=remove)
            )


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.stoker-partial")


def _save(save: Callable[..., None], checkpoint: Any, path: Any, **options: Any) -> None:
    if "://" in str(path):  # Object stores show a file only once it is whole.
        save(checkpoint, path, **options)
        return
    path = Path(path).expanduser()
    save(checkpoint, _draft_of(path), **options)
    _draft_of(path).replace(path)


def _link(trainer: Any, target: str, link: str) -> None:
    if trainer.is_global_zero and Path(target).absolute() != Path(link).absolute():
        _point(Path(link), Path(target))
    trainer.strategy.barrier()


def _point(link: Path, target: Path) -> None:
    draft = _draft_of(link)
    draft.unlink(missing_ok=True)
    try:
        draft.symlink_to(os.path.relpath(target, link.parent))
    except OSError:  # As Lightning does on a file system without links.
        shutil.copy(target, draft)
    draft.replace(link)


def _remove(remove: Callable[[Any, str], None], callback: Any, trainer: Any, path: str) -> None:
    link = Path(callback.last_model_path)
    if trainer.is_global_zero and link.is_symlink() and link.resolve() == Path(path).resolve():
        _point(link, Path(callback._last_checkpoint_saved))
    remove(trainer, path)
