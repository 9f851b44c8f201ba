"""Turns a `checkpoint-N` folder of Transformers' Trainer into the parts of a checkpoint."""

import json
import math
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from stoker import _C, _model
from stoker._formats import reading, transformers_optimizer
from stoker._state import Weights
from stoker._types import StrPath

_PROGRESS = "trainer_state.json"


class Batching(NamedTuple):
    """How this run goes through its data."""

    size: int | None
    """The loader's batches, if that is known."""
    ranks: int
    """That share them out."""
    window: int


def find(path: StrPath) -> Path | None:
    """`path` if it is such a folder, or the newest in it if it is an `output_dir`."""
    folder = Path(path)
    if not folder.is_dir() or _C.find_checkpoint(path):
        return None
    numbered = {
        int(match[1]): file.parent
        for file in folder.glob(f"checkpoint-*/{_PROGRESS}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", file.parent.name))
    }
    return (
        numbered[max(numbered)] if numbered else folder if (folder / _PROGRESS).exists() else None
    )


def parts_in(
    folder: Path, model: nn.Module, live: dict[str, Any], scheduler: Any, batching: Batching
) -> dict[str, Any]:
    """`live`, an Accelerator's state dict, with what the folder has in place of its own."""
    if not (folder / "optimizer.pt").exists():
        raise ValueError(
            f"'{folder}' has no optimizer.pt, as with save_only_model, DeepSpeed or FSDP; take its "
            "weights alone with stoker.load_weights"
        )
    model = _model.unwrapped(model)
    weights = _with_ties(reading.weights_for(model, folder, live["model"]), model)
    try:
        return live | _converted(folder, model, weights, live, scheduler, batching)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"'{folder}' is not as Transformers writes it: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"cannot take up the run in '{folder}': {error}") from None


def _converted(
    folder: Path,
    model: nn.Module,
    weights: Weights,
    live: dict[str, Any],
    scheduler: Any,
    batching: Batching,
) -> dict[str, Any]:
    progress = _read(folder / _PROGRESS)
    saved = _read(folder / "optimizer.pt")
    optimizer, origins = transformers_optimizer.by_names(saved, live["optimizer"], model, weights)
    counts = {"updates": progress["global_step"], "skipped": 0, "skips_in_a_row": 0}
    no_window = dict.fromkeys(("window", "buffers_before_window", "grad_norm"))
    parts = {
        "model": weights,
        "optimizer": optimizer,
        "accelerator": live["accelerator"] | counts | no_window,
        "data": _position(progress, batching),
    }
    if scheduler is not None:
        saved_schedule = _read(folder / "scheduler.pt")
        state = transformers_optimizer.schedule(
            saved_schedule, live["scheduler"]["state"], origins, scheduler
        )
        parts["scheduler"] = live["scheduler"] | {"state": state}
    elif any(
        group["lr"] != group.get("initial_lr", group["lr"]) for group in saved["param_groups"]
    ):
        parts["scheduler"] = None  # The engine warns that it goes unused.
    if "ema" in live:
        averages = {name: weights.get(name, v) for name, v in live["ema"]["averages"].items()}
        parts["ema"] = live["ema"] | {"updates": 0, "averages": Weights(averages)}
    if "loss_scale" in live and (folder / "scaler.pt").exists():
        scaler = _read(folder / "scaler.pt")
        parts["loss_scale"] = {
            "loss_scale": scaler["scale"],
            "clean_updates": scaler["_growth_tracker"],
        }
    for name in ("rng_state.pth", "rng_state_0.pth"):
        if (folder / name).exists():
            parts["random"] = _generators(_read(folder / name))
    return parts


def _read(file: Path) -> Any:
    """Runs no code. Beside tensors, a file may hold the array of numpy's generator."""
    import numpy as np

    arrays: list[Any] = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype("u4"))]
    with file.open("rb") as opened, torch.serialization.safe_globals(arrays):
        try:
            if file.suffix == ".json":
                return json.load(opened)
            return torch.load(opened, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError) as error:
            message = f"{file.name} is damaged, or holds more than tensors and plain values"
            raise ValueError(f"{message} ({type(error).__name__})") from error


def _with_ties(weights: Weights, model: nn.Module) -> Weights:
    """A file has a tied weight under any one of its names."""
    named = [
        (_model.bare(name), id(v)) for name, v in model.named_parameters(remove_duplicate=False)
    ]
    given = {identity: weights[name] for name, identity in named if name in weights}
    return Weights(
        {name: given[identity] for name, identity in named if identity in given} | weights
    )


def _position(progress: dict[str, Any], batching: Batching) -> dict[str, Any]:
    """An epoch's last window may be short, so its length in updates is rounded up."""
    updates, epochs = progress["global_step"], progress["epoch"] or 0
    epoch, within = int(epochs), 0
    if epochs > epoch:
        length = math.ceil(updates / epochs - 1e-6)
        within = updates - epoch * length
        ours = batching.size and math.ceil(batching.size / (batching.ranks * batching.window))
        if ours not in (None, length):
            warnings.warn(
                f"An epoch had {length} updates, and now has {ours}. So epoch {epoch + 1} starts "
                f"again, and not after {within} of them.",
                stacklevel=5,
            )
            within = 0
    return {
        "epoch": epoch,
        "batch": within * batching.window * batching.ranks,
        "source": {"signature": "", "is_foreign": True} if within else None,
    }


def _generators(saved: dict[str, Any]) -> dict[str, Any]:
    states = {"cpu": saved["cpu"], "host": {"python": saved["python"], "numpy": saved["numpy"]}}
    if "cuda" in saved:
        states["cuda"] = saved["cuda"][0] if isinstance(saved["cuda"], list) else saved["cuda"]
    return states
