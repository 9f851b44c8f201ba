"""Keeps the rebuilding of a model from fetching or opening what its config names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TIMM_ARGUMENTS = ("model_args", "timm_kwargs", "backbone_kwargs")
_TIMM_SOURCE = re.compile(r"[\w-]+:")  # As "hf-hub:" and "local-dir:".


def outside_sources(config: Any) -> Iterator[str]:
    """The options, at any depth, for which a library would read a repository or a file."""
    if isinstance(config, list):
        for entry in config:
            yield from outside_sources(entry)
    elif isinstance(config, dict):
        has_backbone = config.get("backbone_config") or config.get("model_type") == "timm_backbone"
        for key, value in config.items():
            if key in ("architecture", "backbone") and isinstance(value, str):
                if _TIMM_SOURCE.match(value) or (key == "backbone" and not has_backbone):
                    yield f"{key}={value!r}"
            elif key in _TIMM_ARGUMENTS and isinstance(value, dict):
                loaded = (name for name in ("checkpoint_path", "pretrained") if value.get(name))
                yield from (f"{key}.{name}={value[name]!r}" for name in loaded)
            yield from outside_sources(value)


@contextmanager
def hub_offline() -> Iterator[None]:
    """The switch is the whole process's. Import diffusers' models first, since they copy it."""
    from huggingface_hub import constants, errors

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        raise ValueError(
            "the model's config needs the Hub, which export never asks; export its state dict to "
            f"a .pt file. {error}"
        ) from None
    finally:
        constants.HF_HUB_OFFLINE = was_offline
