"""What a checkpoint records of a model, so that it can be exported. It is data, and never code."""

import sys
from typing import Any

from torch import nn

from stoker import _model, _secrets
from stoker._formats import adapters, pretrained
from stoker.quant._frozen import quantized_layers


def describe(model: nn.Module) -> dict[str, Any] | None:
    """The part "architecture", which docs/formats.md lists."""
    model = _model.unwrapped(model)
    if not adapters.configs_of(model) and not pretrained.library_of(type(model)):
        return None
    try:
        return _of_base(adapters.base_of(model)) | _of_adapters(model) | _of_layers(model)
    except Exception as error:  # The checkpoint matters more than its export.
        return {"error": f"{type(error).__name__}: {error}"}


def _of_base(base: Any) -> dict[str, Any]:
    library = pretrained.library_of(type(base))
    if library is None:
        return {}
    configured = base.config if library == "transformers" else base
    files = {"config.json": configured.to_json_string()}
    if library == "transformers" and getattr(base, "generation_config", None):
        files["generation_config.json"] = base.generation_config.to_json_string()
    source = str(getattr(base.config, "_name_or_path", None) or "")
    return {
        "library": library,
        "class": _name_in(library, type(base)),
        "config_class": _name_in(library, type(base.config)),
        "name_or_path": _secrets.without_credentials(source),
        "files": {name: _secrets.left_out_of_config(text) for name, text in files.items()},
    }


def _name_in(library: str, kind: type) -> str | None:
    """None for a class that the library does not offer, such as a script's own subclass."""
    is_offered = getattr(sys.modules[library], kind.__name__, None) is kind
    return kind.__name__ if is_offered else None


def _of_adapters(model: nn.Module) -> dict[str, Any]:
    if not adapters.configs_of(model):
        return {}
    embeddings = adapters.has_resized_embeddings(model) or "auto"
    described: dict[str, Any] = {
        name: {
            "config": _secrets.left_out_of_config(adapters.config_text(model, name)),
            "tensors": adapters.contents(model, name, embeddings=embeddings),
        }
        for name in adapters.configs_of(model)
    }
    return {
        "adapters": described,
        "active_adapters": adapters.active_in(model),
        "is_merged": any(vars(module).get("merged_adapters") for module in model.modules()),
    }


def _of_layers(model: nn.Module) -> dict[str, Any]:
    layers = {_model.bare(name): form for name, form in quantized_layers(model).items()}
    return {"quantized": layers} if layers else {}
