"""Calls a model on a batch, and finds the loss in what comes back."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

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
    takes_one = len(positional) == 1 and inspect.Parameter.VAR_POSITIONAL not in kinds

    def forward(model: nn.Module, batch: Any) -> Any:
        if required == ["batch"]:
            return model(batch)
        if isinstance(batch, Mapping) and batch.keys() >= set(required):
            takes_all = takes_any_keyword or not has_loss_fn
            return model(
                **{key: value for key, value in batch.items() if takes_all or key in names}
            )
        if isinstance(batch, (list, tuple)):
            if has_loss_fn:  # The rest are targets.
                return model(*batch[: max(len(required), 1)])
            if len(batch) == 1 or not takes_one:
                return model(*batch)
        return model(batch)

    return forward


def as_step(result: Any) -> Mapping[str, Any]:
    """A loss, `(loss, count)`, a dict, or something with `.loss`, as a dict."""
    if isinstance(result, Tensor):
        return {"loss": result}
    if isinstance(result, (dict, Mapping)):
        return result
    if isinstance(getattr(result, "loss", None), Tensor):
        return {"loss": result.loss}
    if isinstance(result, (tuple, list)) and len(result) == 2:
        return {"loss": result[0], "count": result[1]}
    raise TypeError(
        f"expected a loss, (loss, count), a dict with 'loss' or something with .loss, but got a "
        f"{type(result).__name__}; return one of those, or pass a loss_fn"
    )


def as_metrics(result: Any) -> dict[str, Tensor | float]:
    if not isinstance(result, Mapping):
        raise TypeError(f"metric_fn must return a dict, but gave a {type(result).__name__}")
    metrics = {}
    for name, value in result.items():
        try:
            metrics[name] = value.reshape(()) if isinstance(value, Tensor) else float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"metric_fn's {name!r} must be one number; take its mean") from error
    return metrics
