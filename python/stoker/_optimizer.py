"""What only Python can tell about a torch optimizer."""

import inspect

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def check_usable(optimizer: object) -> None:
    """Refuse an optimizer that cannot be stepped once a window."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer must be a torch.optim.Optimizer, but got a {name}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(
            f"{name} evaluates the loss again within its step, which an Accelerator cannot do; "
            "use another optimizer"
        )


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
