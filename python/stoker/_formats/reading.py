"""Reads another library's weights under the names that the live model has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from stoker import _C, _model
from stoker._formats import adapters, pretrained
from stoker._state import Weights


def weights_for(model: nn.Module, path: Path, live: Mapping[str, Any], prefix: str = "") -> Weights:
    """Changes nothing. What the files need not have, as an adapter's base, is taken from `live`."""
    model = _model.unwrapped(model)
    is_checkpoint = _C.find_checkpoint(path) is not None
    if not is_checkpoint and not prefix and (folders := adapters.folders_in(path, model)):
        found = {name: adapters.read(model, name, folder) for name, folder in folders.items()}
        return Weights(adapters.with_adapters(model, found, live))
    try:
        stored = _C.weights_for(model, path, prefix)
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read '{path}': it has text that is not UTF-8: {error}") from None
    if not isinstance(stored, Mapping):
        raise ValueError(
            f"'{path}' has a {type(stored).__name__} in place of a dict of weights; it is damaged"
        )
    if is_checkpoint:
        return Weights(stored)
    if adapters.is_adapter(model, stored, live):
        return Weights(adapters.with_adapters(model, {adapters.active_in(model)[0]: stored}, live))
    # A file with none but the live names is a state dict, whose layouts are the live ones too.
    if path.is_dir() or path.suffix == ".json" or not stored.keys() <= live.keys():
        stored = pretrained.converted(model, stored, live)
    return Weights(stored)
