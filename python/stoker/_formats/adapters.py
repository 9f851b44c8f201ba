"""Between the names of a PEFT model's weights and those in its adapters' files."""

import copy
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoker import _C, _model

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
DEFAULT = "default"
"""The adapter that is stored in a folder itself. Any other has a folder of its name there."""
PREFIX = "base_model.model."

# These decide what an adapter computes, and its weights' shapes do not show them.
_SCALING_OPTIONS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")
# These values of `init_lora_weights` change the base, and the adapter fits only the changed one.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def configs_of(model: nn.Module) -> dict[str, Any]:
    configs = getattr(model, "peft_config", None)
    return configs if isinstance(configs, dict) else {}


def base_of(model: Any) -> Any:
    """Transformers and diffusers can also hold adapters themselves, with no model around them."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def active_in(model: Any) -> list[str]:
    active = getattr(model, "active_adapters", configs_of(model))
    return list(active() if callable(active) else active)


def config_text(model: nn.Module, name: str) -> str:
    """As `save_pretrained` writes it."""
    options = configs_of(model)[name].to_dict() | {"inference_mode": True}
    if options.get("task_type") is None:
        base = type(base_of(model))
        options["auto_mapping"] = {
            "base_model_class": base.__name__,
            "parent_library": base.__module__,
        }
    return json.dumps(options, indent=2, sort_keys=True, default=sorted)


def contents(model: nn.Module, name: str, *, embeddings: bool | str) -> dict[str, str | Tensor]:
    """For each tensor of the adapter's file, the model's name for it, or else its values.

    PEFT computes some, such as a prompt. `embeddings` is its `save_embedding_layers`.
    """
    import peft

    config, state = configs_of(model)[name], model.state_dict()
    source, config.base_model_name_or_path = config.base_model_name_or_path, None  # Asks no hub.
    prompts = getattr(model, "prompt_encoder", None) if config.is_prompt_learning else None
    restore_modes = _model.switch_mode(prompts or nn.Module(), False)  # Draws no dropout.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stored = peft.get_peft_model_state_dict(
                model, dict(state), name, save_embedding_layers=embeddings
            )
    finally:
        config.base_model_name_or_path = source
        restore_modes()
    names = {id(tensor): _model.bare(key) for key, tensor in state.items()}
    prefix = PREFIX if base_of(model) is model else ""
    return {prefix + _model.bare(key): names.get(id(v), v) for key, v in stored.items()}


def has_resized_embeddings(model: nn.Module) -> bool:
    """Going by the config of its base, if that is on this machine."""
    config: Any = getattr(base_of(model), "config", None)
    if getattr(config, "vocab_size", None) and (source := getattr(config, "name_or_path", None)):
        with suppress(OSError, ValueError):
            original, _ = config.get_config_dict(source, local_files_only=True)
            return bool(original.get("vocab_size", config.vocab_size) != config.vocab_size)
    return False


def folders_in(folder: Path, model: nn.Module) -> dict[str, Path]:
    """Where each of the model's adapters is stored. A lone one serves whichever is active."""
    configs = configs_of(model)
    found = {name: folder / name for name in configs if (folder / name / CONFIG).is_file()}
    if not (folder / CONFIG).is_file():
        return found
    if not configs:
        if (folder / "config.json").exists() or any(folder.glob("model.safetensors*")):
            return {}
        raise ValueError(
            f"'{folder}' holds a PEFT adapter, but the model has none; first add it with "
            "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))"
        )
    if not found:
        return dict.fromkeys(active_in(model)[:1], folder)
    return {DEFAULT: folder, **found} if DEFAULT in configs else found


def is_adapter(model: nn.Module, stored: Mapping[str, Any], live: Mapping[str, Any]) -> bool:
    """Whether a file's keys are those of the active adapter, and not of the whole model."""
    if not configs_of(model) or stored.keys() <= live.keys():
        return False
    keys = contents(model, active_in(model)[0], embeddings=False).keys()
    return bool((keys - live.keys()) & stored.keys())


def read(model: nn.Module, name: str, folder: Path) -> dict[str, Any]:
    """Refuses an adapter that the model would scale otherwise, or add to another base."""
    try:
        theirs = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read '{folder / CONFIG}': {error}") from None
    ours = json.loads(config_text(model, name))
    for option in _SCALING_OPTIONS:
        if option in theirs and (theirs[option] or None) != (ours.get(option) or None):
            raise ValueError(
                f"the adapter in '{folder}' has {option}={theirs[option]!r}, but the model's has "
                f"{ours.get(option)!r}; make the model with the folder's config"
            )
    starts = [config.get("init_lora_weights", True) for config in (theirs, ours)]
    methods = {str(start).lower() for start in starts}
    if len(methods) > 1 and any(method.startswith(_CHANGING_THE_BASE) for method in methods):
        raise ValueError(
            f"the adapter in '{folder}' has init_lora_weights={starts[0]!r}, but the model's has "
            f"{starts[1]!r}, which leaves other weights in the base; make the model with the "
            "folder's config"
        )
    older = folder / "adapter_model.bin"
    file = older if older.exists() and not (folder / WEIGHTS).exists() else folder / WEIGHTS
    return _C.weights_for(model, file, "")


def with_adapters(
    model: nn.Module, adapters: Mapping[str, dict[str, Any]], live: Mapping[str, Any]
) -> dict[str, Any]:
    """The state dict `live`, with what these adapters' files hold in place of the adapters' own."""
    own = {key for name in adapters for key in _keys_of(model, name, live)}
    weights = {key: entry for key, entry in live.items() if key not in own}
    for name, stored in adapters.items():
        weights |= _under_live_names(model, name, stored)
    return weights


def _keys_of(model: nn.Module, name: str, live: Mapping[str, Any]) -> list[str]:
    named = [key for key in contents(model, name, embeddings=False).values() if type(key) is str]
    return [*named, *(key for key in live if key.startswith(f"prompt_encoder.{name}."))]


def _under_live_names(model: nn.Module, name: str, stored: dict[str, Any]) -> dict[str, Any]:
    import peft

    renamed: dict[str, Any] = {}
    listener: Any = copy.copy(model)  # It takes what PEFT would load, so that nothing changes yet.
    listener.load_state_dict = lambda weights, **_: renamed.update(weights)
    if configs_of(model)[name].is_prompt_learning:
        listener._modules = {
            **model._modules,
            "prompt_encoder": copy.deepcopy(model.prompt_encoder),
        }
    try:
        peft.set_peft_model_state_dict(listener, stored, name)
    except KeyError as error:
        raise ValueError(f"the adapter lacks {error}; is it from another model?") from None
    except RuntimeError as error:
        raise ValueError(f"the adapter does not fit the model: {error}") from None
    if "prompt_embeddings" in renamed:
        renamed[f"prompt_encoder.{name}.embedding.weight"] = renamed.pop("prompt_embeddings")
    return {_model.bare(key): entry for key, entry in renamed.items()}
