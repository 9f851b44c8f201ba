"""Writes a checkpoint's weights as PEFT, Transformers or diffusers would have saved them."""

import importlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stoker import _C
from stoker._formats import adapters, offline, pretrained, transformers_run
from stoker._state import Weights
from stoker._types import StrPath
from stoker.quant._frozen import dequantized

_STATE_DICT_ENDINGS = (".pt", ".ckpt")
_FILE_ENDINGS = (*_STATE_DICT_ENDINGS, ".pth", ".bin", ".safetensors", ".safetensor")
_WEIGHTS = {"transformers": "model.safetensors", "diffusers": "diffusion_pytorch_model.safetensors"}
# Others have a merge_and_unload too, but fetch what their configs name, as X-LoRA and Shadow do.
_MERGEABLE = re.compile(
    "ADALORA|ADAMSS|BEFT|BOFT|C3A|DEFT|DELORA|FOURIERFT|FROD|GLORA|GRALORA|HIRA|HRA|IA3|LN_TUNING|"
    "LOHA|LOKR|LORA|MISS|OFT|OSF|PACA|PEANUT|PSOFT|PVERA|RANDLORA|ROAD|SHIRA|SUPERTUNING|TINYLORA|"
    "TRAINABLE_TOKENS|UNILORA|VBLORA|VERA|WAVEFT"
)

Architecture = dict[str, Any]


def export(checkpoint: StrPath, out: StrPath, *, ema: bool, merge: bool) -> None:
    directory, path = _C.find_checkpoint(checkpoint), Path(out)
    parts = _C.read_parts(directory, ["architecture", "requires_grad"]) if directory else {}
    architecture: Architecture = parts.get("architecture") or {}
    is_folder = path.is_dir() or (path.suffix.lower() not in _FILE_ENDINGS and not path.exists())
    has_adapters = "adapters" in architecture
    if (merge or is_folder) and (saved := transformers_run.find(checkpoint)):
        raise ValueError(
            f"'{saved}' was saved by Transformers' Trainer, so from_pretrained loads it as it is. "
            "To merge an adapter into its base, load it with peft.AutoPeftModel.from_pretrained, "
            "and call merge_and_unload()"
        )
    if "error" in architecture and (merge or is_folder):
        raise ValueError(
            f"'{checkpoint}' does not say what its model is, as describing that failed with "
            f"{architecture['error']}; export its state dict to a .pt file"
        )
    if merge and not has_adapters:
        raise ValueError(
            f"'{checkpoint}' records no PEFT adapter to merge; if an earlier Stoker saved it, load "
            "it in its script and save it again"
        )
    wants_adapter = has_adapters and path.suffix.lower() not in _STATE_DICT_ENDINGS
    if not (merge or wants_adapter or (architecture and is_folder)):
        return _C.export_weights(checkpoint, out, ema)

    # Under this name a library looks for a whole model, and would take an adapter for none.
    if path.name == _WEIGHTS.get(architecture.get("library", "")):
        merge = True
    weights = _C.weights_to_export(checkpoint, ema)
    if has_adapters and not merge:
        files = _adapter_files(architecture, weights, ema)
        _warn_of_left_out(architecture, parts.get("requires_grad", {}))
        if is_folder:
            return _write_adapters(path, architecture, files)
        if len(files) > 1:
            raise ValueError(f"the run has the adapters {[*files]}; export them to a folder")
        return _C.write_state_file(path, Weights(*files.values()))
    weights = dequantized(weights, architecture.get("quantized", {}))
    if is_folder:
        return _write_model(path, architecture, weights)
    return _C.write_state_file(path, Weights(_rebuilt(architecture, weights).state_dict()))


def _adapter_files(
    architecture: Architecture, weights: dict[str, Any], ema: bool
) -> dict[str, dict[str, Any]]:
    files: dict[str, dict[str, Any]] = {}
    for name, adapter in architecture["adapters"].items():
        files[name] = {}
        for key, source in adapter["tensors"].items():
            if ema and not isinstance(source, str):
                raise ValueError(
                    f"PEFT computes {key!r} from the weights, so the EMA has no average of it; "
                    "call the model's save_pretrained within ema.average_parameters()"
                )
            # Copies, since PEFT needs a tied tensor under each of its names.
            files[name][key] = (weights[source] if isinstance(source, str) else source).clone()
    return files


def _warn_of_left_out(architecture: Architecture, requires_grad: dict[str, bool]) -> None:
    sources = [v for each in architecture["adapters"].values() for v in each["tensors"].values()]
    if not all(isinstance(source, str) for source in sources):
        return
    if left_out := sorted({name for name, flag in requires_grad.items() if flag} - {*sources}):
        warnings.warn(
            f"The run trains {len(left_out)} weights that are in no adapter, such as "
            f"{left_out[0]!r}, so PEFT will not load them. Export a merged model to keep them.",
            stacklevel=4,
        )


def _write_adapters(
    folder: Path, architecture: Architecture, files: dict[str, dict[str, Any]]
) -> None:
    with _staged(folder, rivals=["manifest.json", "config.json"]) as stage:
        for name, tensors in files.items():
            if Path(name).name != name or name == "..":
                raise ValueError(f"the adapter {name!r} cannot have a folder of its name")
            own = stage if name == adapters.DEFAULT else stage / name
            _C.write_state_file(own / adapters.WEIGHTS, Weights(tensors))
            (own / adapters.CONFIG).write_text(architecture["adapters"][name]["config"], "utf-8")


def _write_model(folder: Path, architecture: Architecture, weights: dict[str, Any]) -> None:
    with _staged(folder, rivals=["manifest.json", adapters.CONFIG]) as stage:
        if "adapters" in architecture or not _obstacle_to_rebuilding(architecture):
            _rebuilt(architecture, weights).save_pretrained(stage)
        else:
            _C.write_state_file(stage / _WEIGHTS[architecture["library"]], Weights(weights))
            (stage / "config.json").write_text(architecture["files"]["config.json"], "utf-8")
        if text := architecture["files"].get("generation_config.json"):
            (stage / "generation_config.json").write_text(text, "utf-8")
        whole = _WEIGHTS[architecture["library"]]
        earlier = [name for name in (whole, f"{whole}.index.json") if not (stage / name).exists()]
    for name in earlier:  # Else an earlier export, sharded otherwise, might be loaded instead.
        (folder / name).unlink(missing_ok=True)


@contextmanager
def _staged(folder: Path, rivals: list[str]) -> Iterator[Path]:
    """What is written there moves into `folder` once it is all whole. Other files there stay."""
    for name in rivals:
        if (folder / name).exists():
            raise ValueError(f"'{folder}' holds {name}, so is in other use; choose another folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    beside = folder if folder.is_dir() else folder.parent
    with tempfile.TemporaryDirectory(prefix=".stoker-partial-", dir=beside) as name:
        yield (stage := Path(name))
        files = [file for file in stage.rglob("*") if file.is_file()]
        for file in files:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        for file in files:
            target = folder / file.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


def _obstacle_to_rebuilding(architecture: Architecture) -> str | None:
    if not architecture.get("class"):
        return "its class is not one of Transformers' or diffusers' own"
    config = json.loads(architecture["files"]["config.json"])
    if "quantization_config" in config:
        return "another library has quantised its weights"
    if source := next(offline.outside_sources(config), None):
        return f"its config has {source}, and export reads nothing but the checkpoint"
    if architecture.get("is_merged"):
        return "it was saved with its adapters merged in"
    return None


def _rebuilt(architecture: Architecture, weights: dict[str, Any]) -> Any:
    """The library's own model, which holds the tensors of `weights`, with any adapters merged."""
    if obstacle := _obstacle_to_rebuilding(architecture):
        raise ValueError(
            f"cannot make a merged model, as {obstacle}; export the adapter to a folder, or load "
            "the checkpoint in its script and call merge_and_unload()"
        )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of configs, which the run has heard already.
        try:
            model = _blank_model(architecture)
            if "adapters" in architecture:
                with offline.hub_offline():
                    model = _with_blank_adapters(model, architecture)
        except ImportError as error:
            raise ValueError(f"this export needs a package that is missing: {error}") from None
        if "adapters" in architecture and not any(key.startswith("base_model.") for key in weights):
            weights = {adapters.PREFIX + key: entry for key, entry in weights.items()}
        try:
            model.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError(
                "the model is not the one that its config describes, so only its own script can "
                f"load it; export its state dict to a .pt file. {error}"
            ) from None
        if "adapters" not in architecture:
            return model
        return model.merge_and_unload(adapter_names=architecture["active_adapters"])


def _without_kernels(options: dict[str, Any]) -> dict[str, Any]:
    """These may name a repository of code."""
    return {key: value for key, value in options.items() if "_implementation" not in key}


def _blank_model(architecture: Architecture) -> Any:
    """Its weights are never written to, and so take no memory."""
    library, name = architecture["library"], architecture["class"]
    package = importlib.import_module(library) if library in _WEIGHTS else None
    kind: Any = getattr(package, name, None)
    if not isinstance(kind, type) or pretrained.library_of(kind) != library:
        raise ValueError(
            f"the installed {library} has no model {name!r}; install the run's version"
        )
    make: Any = kind
    options = json.loads(architecture["files"]["config.json"], object_hook=_without_kernels)
    if library == "diffusers":
        from diffusers.models.modeling_utils import no_init_weights

        with offline.hub_offline(), no_init_weights():
            return make.from_config(options)

    from transformers import PreTrainedConfig, initialization

    config_class: Any = getattr(package, architecture["config_class"] or "", make.config_class)
    if PreTrainedConfig not in getattr(config_class, "__mro__", ()):
        raise ValueError(f"{architecture['config_class']!r} is not one of Transformers' configs")
    with offline.hub_offline(), tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(options, file)
        file.flush()
        config = config_class.from_json_file(file.name)
    with offline.hub_offline(), initialization.no_init_weights():
        model = make(config)
    model.tie_weights()
    return model


def _with_blank_adapters(model: Any, architecture: Architecture) -> Any:
    import peft

    for name, adapter in architecture["adapters"].items():
        options = json.loads(adapter["config"])
        if not _MERGEABLE.fullmatch(kind := str(options.get("peft_type"))):
            raise ValueError(f"export cannot merge {kind}; export the adapter alone")
        if isinstance(options.get("init_lora_weights"), str):  # Those would work on the weights.
            options["init_lora_weights"] = True
        options.pop("megatron_config", None)
        config = peft.PeftConfig.from_peft_type(**options)
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.PeftModel(model, config, name)
    return model
