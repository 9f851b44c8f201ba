"""Fits the optimizer and schedule of Transformers' Trainer to a run with groups of its own.

torch stores a parameter's state under its place in the groups, and the Trainer makes two: those
that decay, and the rest.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from stoker import _model
from stoker.schedules import LRSchedule

_NOT_OF_THE_RULE = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
# A file does not name its optimizer, but these options tell the rules apart.
_TELLING_OPTIONS = {"betas", "eps", "momentum", "alpha", "rho", "lr_decay", "momentum_decay"}
_ELEMENTWISE_STATE = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
_OF_EACH_GROUP = {"base_lrs", "_last_lr", "min_lrs"}

Origins = list[int | None]
"""For each of this run's groups, a saved group that had its parameters."""


def by_names(
    saved: dict[str, Any], live: dict[str, Any], model: nn.Module, weights: Mapping[str, Any]
) -> tuple[dict[str, Any], Origins]:
    """A checkpoint's part "optimizer" in place of `live`, from torch's state dict `saved`."""
    if "opaque" in live:
        raise ValueError(f"{live['kind']} has a state of its own form; use the run's optimizer")
    theirs = saved["param_groups"]
    names = _names_in_groups(saved, live, model, weights)
    group_of = {name: index for index, group in enumerate(names) for name in group}
    state = {
        name: saved["state"][place]
        for group, members in zip(theirs, names, strict=True)
        for place, name in zip(group["params"], members, strict=True)
        if place in saved["state"]
    }
    held = {name for group in live["param_groups"] for name in group["params"]}
    if lacking := sorted(state.keys() - held):
        raise ValueError(f"it trains {lacking[0]!r}, which this run's optimizer does not have")

    groups: list[dict[str, Any]] = []
    origins: Origins = []
    for ours in live["param_groups"]:
        members = {group_of[name]: name for name in reversed(ours["params"]) if name in group_of}
        options = {name: _options(theirs[at], ours, live["kind"]) for at, name in members.items()}
        groups.append(ours | _in_common(options))
        origins.append(next(iter(members), None))
    return live | {"param_groups": groups, "state": state}, origins


def _names_in_groups(
    saved: dict[str, Any], live: dict[str, Any], model: nn.Module, weights: Mapping[str, Any]
) -> list[list[str]]:
    """As the Trainer groups them, unless it was handed an optimizer like this run's."""
    from transformers import Trainer

    groups = saved["param_groups"]
    parameters = _model.parameters(model)
    trained = [name for name, parameter in parameters if parameter.requires_grad]
    decaying = {*map(_model.bare, Trainer.get_decay_parameter_names(None, model))}
    guesses = [
        [[_model.bare(name) for name in group.get("param_names", ())] for group in groups],
        [[name for name in trained if (name in decaying) == side] for side in (True, False)],
        [group["params"] for group in live["param_groups"]],
        [trained],
        [[name for name, _ in parameters]],
    ]
    sizes = [len(group["params"]) for group in groups]
    faults = []
    for guess in (guess for guess in guesses if [*map(len, guess)] == sizes):
        if not (fault := _misfit(saved, guess, weights)):
            return guess
        faults.append(fault)
    raise ValueError(
        faults[0]
        if faults
        else f"its optimizer has groups of {sizes} parameters, but Transformers would give this "
        f"model's {[*map(len, guesses[1])]}; freeze the same layers, and add the same adapters"
    )


def _misfit(
    saved: dict[str, Any], names: list[list[str]], weights: Mapping[str, Any]
) -> str | None:
    for group, members in zip(saved["param_groups"], names, strict=True):
        for place, name in zip(group["params"], members, strict=True):
            if name not in weights:
                return f"it has no weight {name!r}; is it from another model?"
            state, weight = saved["state"].get(place, {}), weights[name]
            for key in _ELEMENTWISE_STATE & state.keys() if isinstance(weight, Tensor) else ():
                if state[key] is not None and state[key].shape != weight.shape:
                    return (
                        f"its optimizer's {key} for {name!r} has shape {[*state[key].shape]}, and "
                        f"not {[*weight.shape]}; give this run's optimizer the groups that it had"
                    )
    return None


def _options(theirs: dict[str, Any], ours: dict[str, Any], kind: str) -> dict[str, Any]:
    options = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in theirs.items()
        if key not in _NOT_OF_THE_RULE
    }
    implied = {"initial_lr", "decoupled_weight_decay"} if kind == "adamw" else {"initial_lr"}
    spare = {key for key in options.keys() - ours.keys() - implied if options[key]}
    if differing := spare | (_TELLING_OPTIONS & (options.keys() ^ ours.keys())):
        raise ValueError(
            f"its optimizer is of another kind than this run's {kind!r}, as only one of them has "
            f"{sorted(differing)}; use the same, or load only the weights"
        )
    return {key: value for key, value in options.items() if key in ours}


def _in_common(options: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`options` has a parameter of each saved group that one of this run's groups draws on."""
    first, common = next(iter(options.items()), ("", {}))
    for name, own in options.items():
        for key in common:
            if own.get(key) != common[key]:
                raise ValueError(
                    f"it has {key}={common[key]} for {first!r} and {own.get(key)} for {name!r}, "
                    "but this run's optimizer has them in one group; give it the same groups"
                )
    return common


def schedule(
    saved: dict[str, Any], live: dict[str, Any], origins: Origins, scheduler: Any
) -> dict[str, Any]:
    """The state of `scheduler`, which is now `live`, at the saved step. Its functions stay."""
    is_function_of_step = isinstance(scheduler, (LambdaLR, LRSchedule))
    public = {key for key in saved.keys() ^ live.keys() if not key.startswith("_")}
    if "lr_lambdas" not in saved if is_function_of_step else public:
        raise ValueError(
            f"its schedule is of another kind than this run's {type(scheduler).__name__}; use the "
            "same, as from transformers.get_scheduler"
        )

    def regrouped(key: str, ours: list[Any]) -> list[Any]:
        pairs = zip(origins, ours, strict=True)
        return [own if origin is None else saved[key][origin] for origin, own in pairs]

    state: dict[str, Any] = live | {
        key: regrouped(key, live[key]) if key in _OF_EACH_GROUP else saved[key]
        for key in (saved.keys() & live.keys()) - {"lr_lambdas"}
    }
    if is_function_of_step:
        step, bases = state["last_epoch"], state["base_lrs"]
        if isinstance(scheduler, LRSchedule):
            rates = scheduler.schedule.rates(step, bases)
        else:
            rates = [base * f(step) for base, f in zip(bases, scheduler.lr_lambdas, strict=True)]
        for ours, theirs in zip(rates, regrouped("_last_lr", rates), strict=True):
            if not math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-12):
                warnings.warn(
                    f"At update {step}, the saved run's learning rate was {theirs:.3g}, but this "
                    f"run's schedule gives {ours:.3g}. It follows its own from the next update on.",
                    stacklevel=5,
                )
                break
    return state
