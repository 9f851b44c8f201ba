"""What only Python can tell about a torch optimizer."""

import inspect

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


def rule_of(optimizer: Optimizer) -> str | None:
    """The name of the fused update's rule that can stand in for the optimizer's step."""
    return _RULES.get(type(optimizer))


def check_is_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        name = type(optimizer).__name__
        raise TypeError(f"the optimizer must be a torch.optim.Optimizer, but got a {name}")


def check_usable(optimizer: Optimizer) -> None:
    """Refuse an optimizer that cannot be stepped once a window."""
    check_is_optimizer(optimizer)
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"{name} evaluates the loss again within its step, which an Accelerator cannot do; "
            "use another optimizer"
        )


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        is_tensor = isinstance(group["lr"], torch.Tensor)
        group["lr"] = group["lr"].fill_(rate) if is_tensor else rate


def why_own_step(optimizer: Optimizer) -> str | None:
    """Say why `step()` does more than the optimizer's rule, if it does."""
    if (
        optimizer._optimizer_step_pre_hooks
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
