"""Calls a model on a batch."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from stoker import _model

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def default_forward(model: nn.Module, has_loss_fn: bool) -> Callable[[nn.Module, Any], Any]:
    """Fits the batch to the model's signature, by the rule in docs/trainer.md."""
    try:
        parameters = list(inspect.signature(_model.unwrapped(model).forward).parameters.values())
    except ValueError:  # A built-in, or a traced module.
        parameters = []
    names = {parameter.name for parameter in parameters}
    positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
    required = [parameter.name for parameter in positional if parameter.default is parameter.empty]
    kinds = {parameter.kind for parameter in parameters}
    takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
    takes_any_number = inspect.Parameter.VAR_POSITIONAL in kinds
    takes_one = len(positional) == 1 and not takes_any_number
    inputs = max(len(required), 1)
    could_take_more = takes_any_number or len(positional) > inputs

    def forward(model: nn.Module, batch: Any) -> Any:
        if required == ["batch"]:
            return model(batch)
        if isinstance(batch, Mapping) and batch.keys() >= set(required):
            takes_all = takes_any_keyword or not has_loss_fn
            return model(
                **{key: value for key, value in batch.items() if takes_all or key in names}
            )
        if isinstance(batch, (list, tuple)):
            if has_loss_fn and could_take_more and len(batch) > inputs + 1:
                raise ValueError(
                    f"the batch has {len(batch)} entries, and the model needs {inputs} but takes "
                    "more, so the rest may be inputs, such as a mask, or targets; pass a "
                    "forward_fn, or make the batch a dict with the names that the model takes"
                )
            if has_loss_fn:  # The rest are targets.
                return model(*batch[:inputs])
            if len(batch) == 1 or not takes_one:
                return model(*batch)
        return model(batch)

    return forward
