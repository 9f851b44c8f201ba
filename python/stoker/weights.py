"""A model's weights alone, to and from the files that other programs use."""

from pathlib import Path
from typing import NamedTuple

from torch import nn

from stoker import _C, _model
from stoker._formats import export, reading
from stoker._types import StrPath


class KeyReport(NamedTuple):
    """The keys that only one side had, when weights were loaded."""

    missing: list[str]
    """In the model, but not in the file."""
    unexpected: list[str]
    """In the file, but not in the model."""


def load_weights(
    model: nn.Module, path: StrPath, strict: bool = True, *, prefix: str = ""
) -> KeyReport:
    """Load weights into `model`, all or nothing, without running any code from a file.

    Args:
        path: A safetensors file, a state dict from `torch.save`, a Lightning checkpoint, a folder
            of Transformers, diffusers or PEFT, a checkpoint, or a run's directory.
        strict: If false, keys that only one side has are returned, and not refused.
        prefix: Takes only the keys that begin with this.

    Raises:
        ValueError: For a wrong shape, or if `strict`, a missing or unexpected key.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, but got a {type(model).__name__}")
    weights = reading.weights_for(model, Path(path), _model.state_dict(model), prefix)
    return KeyReport(*_C.load_weights_from(model, weights, path, strict))


def save_weights(model: nn.Module, path: StrPath) -> None:
    """Write the weights: for `torch.load` if `path` ends in .pt or .ckpt, else as safetensors."""
    _C.save_weights(model, path)


def export_weights(
    checkpoint: StrPath, path: StrPath, ema: bool = False, *, merge: bool = False
) -> None:
    """Write a checkpoint's weights, or its EMA's, to a file as `save_weights` does, or to a folder.

    A folder is one that the model's own library loads. Of a PEFT model, it gets the adapters, or
    with `merge`, the base with the active ones merged in.
    """
    export.export(checkpoint, path, ema=ema, merge=merge)
