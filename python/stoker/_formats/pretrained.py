"""The names and layouts under which Transformers and diffusers store a model's weights."""

import copy
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

_MODEL_CLASSES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}


def library_of(kind: type[nn.Module]) -> str | None:
    """The library whose `from_pretrained` makes such models."""
    for library, (module, base) in _MODEL_CLASSES.items():
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], base)):
            return library
    return None


def converted(model: Any, stored: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """What `from_pretrained` would make of `stored`, for a model whose state dict is `live`."""
    match library_of(type(model)):
        case "transformers":
            weights = _converted_by_transformers(model, stored, live)
            return _without_exceptions(model, weights, live)
        case "diffusers":
            model._fix_state_dict_keys_on_load(stored)
    return stored


def _converted_by_transformers(
    model: Any, stored: dict[str, Any], live: Mapping[str, Any]
) -> dict[str, Any]:
    """Its own loader would replace the model's parameters one by one, and so cannot be undone."""
    if int(sys.modules["transformers"].__version__.partition(".")[0]) < 5:
        return stored
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix = model.base_model_prefix

    weights, pending = {}, {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, live)
        if name not in live:
            name, pattern = key, None
        if pattern is None:
            weights[name] = stored.pop(key)
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(by_pattern[pattern])
        pending[name].add_tensor(name, key, pattern, stored.pop(key))
    for name, converter in pending.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except Exception as error:
            raise ValueError(f"the tensors that make up {name!r} do not fit: {error}") from error
        weights |= {key: each[0] if isinstance(each, list) else each for key, each in made.items()}
    return weights


def _without_exceptions(
    model: Any, weights: dict[str, Any], live: Mapping[str, Any]
) -> dict[str, Any]:
    """A class names keys that its files may lack, and those that its older files have to spare."""
    if not hasattr(model, "_adjust_missing_and_unexpected_keys"):
        return weights
    missing = live.keys() - weights.keys()
    keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=weights.keys() - live.keys())
    model._adjust_missing_and_unexpected_keys(keys)
    needed = keys.missing_keys - set(model._keys_to_ignore_on_save or ())
    given = {key: v for key, v in weights.items() if key in live or key in keys.unexpected_keys}
    return {key: live[key] for key in missing - needed} | given
