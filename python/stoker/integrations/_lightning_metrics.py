"""The metrics of an unfinished Lightning epoch, which its schedulers and callbacks will act on."""

from typing import Any

import torch
from torchmetrics import Metric

_KEPT = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def _state_of(metric: Any) -> dict[str, Any]:
    sums = {name: getattr(metric, name) for name in metric._defaults}
    return sums | {"_update_count": metric._update_count, "_forward_cache": metric._forward_cache}


def _set_state(metric: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(metric, name, value)


def _arguments_of(logged: Any) -> dict[str, Any]:
    """With which `self.log` was called."""
    meta = logged.meta
    return {name: getattr(meta, name) for name in _OPTIONS} | {
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
    }


def state_dict(trainer: Any) -> dict[str, Any]:
    modules = trainer.lightning_module.named_modules()
    results = trainer.fit_loop.epoch_loop._results
    state: dict[str, Any] = {
        "latest": {name: getattr(trainer._logger_connector, name) for name in _KEPT},
        "modules": {name: _state_of(each) for name, each in modules if isinstance(each, Metric)},
        "logged": {
            key: {"arguments": _arguments_of(each), "state": _state_of(each)}
            for key, each in results.valid_items()
            if each.meta.sync.group is None
        },
    }
    return dict(_moved(state, "cpu"))


def load_state_dict(trainer: Any, state: dict[str, Any]) -> None:
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results
    state = _moved(state, trainer.strategy.root_device)
    modules = dict(module.named_modules())
    for name in state["modules"].keys() & modules.keys():
        _set_state(modules[name], state["modules"][name])
    for key, logged in state["logged"].items():
        arguments = logged["arguments"]
        value = logged["state"].get("value", modules.get(arguments["metric_attribute"]))
        if value is not None:
            results.log(value=value, sync_dist_fn=trainer.strategy.reduce, **arguments)
            _set_state(results[key], logged["state"])
    for name, values in state["latest"].items():
        getattr(trainer._logger_connector, name).update(values)
