"""What TRL's trainers count for their logs, and leave out of their checkpoints."""

from typing import Any


def state_of(trainer: Any) -> dict[str, Any] | None:
    """The tokens so far, and the metrics of the steps since the last log. None outside TRL."""
    if not hasattr(trainer, "_total_train_tokens"):
        return None
    return {"tokens": trainer._total_train_tokens, "unlogged": dict(trainer._metrics["train"])}


def restore(trainer: Any, state: dict[str, Any] | None) -> None:
    if state is None or not hasattr(trainer, "_total_train_tokens"):
        return
    trainer._total_train_tokens = state["tokens"]
    trainer._metrics["train"].clear()
    trainer._metrics["train"].update(state["unlogged"])
