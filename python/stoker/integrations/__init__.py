"""Stoker within other libraries' trainers, which are imported only when one is attached to."""

from importlib import import_module
from typing import Any, TypeVar

from stoker._types import StrPath
from stoker.integrations._attachment import Attachment

__all__ = ["Attachment", "attach"]

AnyTrainer = TypeVar("AnyTrainer")
_INTEGRATIONS = {
    "transformers": "_transformers",
    "lightning": "_lightning",
    "pytorch_lightning": "_lightning",
}


def _integration_for(trainer: object) -> Any:
    for base in type(trainer).__mro__:
        name = _INTEGRATIONS.get(base.__module__.partition(".")[0])
        if name and base.__name__ == "Trainer":
            return import_module(f"{__name__}.{name}")
    kind = type(trainer)
    raise TypeError(
        "attach takes the Trainer of Transformers, TRL or Lightning, but got a "
        f"{kind.__module__}.{kind.__qualname__}; for any other loop, call stoker.enable()"
    )


def attach(
    trainer: AnyTrainer,
    memory_budget: int | str | None = None,
    *,
    spill_dir: StrPath | None = None,
) -> AnyTrainer:
    """Give a Transformers, TRL or Lightning Trainer Stoker's speed and exact resume.

    Args:
        memory_budget: Bytes, a size such as `"6GiB"`, or a share of the device such as `"80%"`. A
            second call replaces it.
        spill_dir: The directory for tensors that the budget offloads to disk.

    Returns:
        The same trainer, which gains an `Attachment` as `trainer.stoker`.

    Raises:
        TypeError: For any other kind of trainer.
        ValueError: If the trainer's settings rule a budget out.
    """
    integration = _integration_for(trainer)
    attachment = Attachment(memory_budget, spill_dir)
    if attachment.has_budget and (obstacle := integration.obstacle_to_budget(trainer)):
        raise attachment.refusal(obstacle)
    if not isinstance(vars(trainer).get("stoker"), Attachment):
        integration.hook_into(trainer)
    vars(trainer)["stoker"] = attachment
    return trainer
