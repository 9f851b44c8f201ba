"""What only Python can tell about a torch optimizer."""

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stoker.optimizers import OPTIMIZERS

# A subclass may have changed the rule, so only the exact types are adopted.
_RULES: dict[type, str] = {
    torch.optim.Adam: "adamw",
    torch.optim.AdamW: "adamw",
    torch.optim.SGD: "sgd",
    torch.optim.RMSprop: "rmsprop",
    torch.optim.Adafactor: "adafactor",
    torch.optim.Muon: "muon",
    **{optimizer: optimizer._stoker_rule for optimizer in OPTIMIZERS},
}


_engine = threading.local()


class _StepGuard:
    """A step hook that has an Accelerator check any step which the engine did not ask for."""

    def __init__(self, check: "weakref.WeakMethod[Callable[[], None]]") -> None:
        self._check = check

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        if is_engine_stepping() or not (check := self._check()):
            return
        groups = optimizer.param_groups
        if any(parameter.grad is not None for group in groups for parameter in group["params"]):
            check()


def guard_steps(optimizer: Optimizer, check: Callable[[], None]) -> None:
    """For as long as the object lives whose method `check` is."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # A wrapper may have no hooks.
        guard = _StepGuard(weakref.WeakMethod(check, lambda _: handle.remove()))
        handle = optimizer.register_step_pre_hook(guard)


def is_engine_stepping() -> bool:
    """Whether the engine has chosen an optimizer's own step, and this thread is within it."""
    return getattr(_engine, "is_stepping", False)


def step(optimizer: Optimizer) -> None:
    _engine.is_stepping = True
    try:
        optimizer.step()
    finally:
        _engine.is_stepping = False


def holds_gradients(optimizer: Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad


def has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def switch_mode(optimizer: Any, training: bool) -> None:
    optimizer.train() if training else optimizer.eval()


def add_group(optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
    is_named = "param_names" in optimizer.param_groups[0]  # Then every group must be.
    named = [(str(index), parameter) for index, parameter in enumerate(parameters)]
    optimizer.add_param_group({"params": named if is_named else parameters})


def remove_last_group(optimizer: Optimizer) -> None:
    for parameter in optimizer.param_groups.pop()["params"]:
        optimizer.state.pop(parameter, None)


def rule_of(optimizer: Optimizer) -> str | None:
    """The name of the fused update's rule that can stand in for the optimizer's step."""
    return _RULES.get(type(optimizer))


def check_is_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        name = type(optimizer).__name__
        raise TypeError(f"the optimizer must be a torch.optim.Optimizer, but got a {name}")


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def check_usable(optimizer: Optimizer) -> None:
    """Refuse an optimizer that cannot be stepped once per accumulation window."""
    check_is_optimizer(optimizer)
    name = type(optimizer).__name__
    if needs_closure(optimizer):
        raise ValueError(
            f"{name} evaluates the loss again within its step, which an Accelerator cannot do; "
            "use another optimizer"
        )


def learning_rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def set_learning_rates(optimizer: Optimizer, lrs: list[float]) -> None:
    for group, lr in zip(optimizer.param_groups, lrs, strict=True):
        is_tensor = isinstance(group["lr"], torch.Tensor)
        group["lr"] = group["lr"].fill_(lr) if is_tensor else lr


def why_own_step(optimizer: Optimizer) -> str | None:
    """Say why `step()` does more than the optimizer's rule, if it does."""
    if (
        any(type(hook) is not _StepGuard for hook in optimizer._optimizer_step_pre_hooks.values())
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    ):
        return "it has step hooks"
    step = vars(optimizer).get("step")
    if step is not None and not hasattr(step, "_wrapped_by_lr_sched"):
        return "its step was replaced"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    return None


def keeps_steps_on_device(optimizer: Optimizer) -> bool:
    return any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)


def _is_numbers(value: object) -> bool:
    return type(value) is tuple and all(
        isinstance(each, (int, float, type(None))) for each in value
    )


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """In the form that the engine's `Optimizer::state_dict` describes."""
    own = optimizer.state_dict()
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    is_usual = (
        own.keys() == {"state", "param_groups"}
        and [index for group in own["param_groups"] for index in group["params"]] == [*range(count)]
        and own["state"].keys() <= {*range(count)}
    )
    if not is_usual:
        groups = [
            {"lr": group["lr"], "params": len(group["params"])} for group in optimizer.param_groups
        ]
        return {
            "kind": type(optimizer).__name__,
            "param_groups": groups,
            "state": [],
            "opaque": own,
        }
    groups = [
        {
            key: len(value) if key == "params" else list(value) if _is_numbers(value) else value
            for key, value in group.items()
            if key != "param_names" and not callable(value)
        }
        for group in own["param_groups"]
    ]
    return {
        "kind": rule_of(optimizer) or type(optimizer).__name__,
        "param_groups": groups,
        "state": [own["state"].get(index) or None for index in range(count)],
    }


def _quick_to_search(indices: list[int]) -> Sequence[int]:
    """torch searches a group's indices once for each tensor that it loads."""
    run = range(indices[0], indices[-1] + 1) if indices else range(0)
    return run if list(run) == indices else indices


def _load_casting(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Newer releases warn that they cast the state to its parameters' types, unless asked to."""
    with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(False):
        optimizer.load_state_dict(state)


def load_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if "opaque" in saved:
        _load_casting(optimizer, saved["opaque"])
        set_learning_rates(optimizer, [float(group["lr"]) for group in saved["param_groups"]])
        return
    groups = optimizer.state_dict()["param_groups"]
    for group, options in zip(groups, saved["param_groups"], strict=True):
        for key in options.keys() - {"params"}:
            is_tuple = isinstance(group.get(key), tuple) and isinstance(options[key], list)
            group[key] = tuple(options[key]) if is_tuple else options[key]
        if type(optimizer).load_state_dict is Optimizer.load_state_dict:
            group["params"] = _quick_to_search(group["params"])
    states = {index: state for index, state in enumerate(saved["state"]) if state is not None}
    for state in states.values():
        if rule_of(optimizer) and isinstance(state.get("step"), int):  # As C++ saves it.
            state["step"] = torch.tensor(float(state["step"]), device="cpu")
    _load_casting(optimizer, {"state": states, "param_groups": groups})

    # torch has cast each tensor to its parameter's type.
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, state in states.items():
        loaded = optimizer.state[parameters[index]]
        for name, value in state.items():
            cast = loaded.get(name)
            if (
                isinstance(value, torch.Tensor)
                and isinstance(cast, torch.Tensor)
                and cast.dtype != value.dtype
            ):
                loaded[name] = value.to(cast.device)
