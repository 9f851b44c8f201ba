"""A model's weights alone, to and from the files that other programs use."""

from typing import NamedTuple

from torch import nn

from stoker import _C
from stoker._types import StrPath


class KeyReport(NamedTuple):
    missing: list[str]
    """The model has them, and the file does not."""
    unexpected: list[str]
    """The file has them, and the model does not."""


def load_weights(model: nn.Module, path: StrPath, strict: bool = True) -> KeyReport:
    """Load weights into `model`, all or nothing, without running any code from a file.

    `path` is a safetensors file, a state dict from `torch.save`, a Hugging Face folder or its index
    of shards, a checkpoint, or a run's directory. Unless `strict`, keys that only one side has are
    returned and not refused.
    """
    return KeyReport(*_C.load_weights(model, path, strict))


def save_weights(model: nn.Module, path: StrPath) -> None:
    """Write a state dict for `torch.load` if the name ends in .pt or .ckpt, else safetensors."""
    _C.save_weights(model, path)


def export_weights(checkpoint: StrPath, path: StrPath, ema: bool = False) -> None:
    """Write a checkpoint's weights, or its EMA's, as `save_weights` does."""
    _C.export_weights(checkpoint, path, ema)
