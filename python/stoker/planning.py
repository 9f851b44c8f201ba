"""Plans memory without training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker import _C, _model, _tree, recompute
from stoker._C import AcceleratorConfig, TrainingPlan
from stoker._forward import ForwardFn, RepeatableForward
from stoker._types import Budget
from stoker.accelerator import config_or_default
from stoker.ema import EMA


def plan(
    model: nn.Module,
    optimizer: Optimizer,
    batch: Any,
    forward_fn: ForwardFn,
    budget: Budget | None = None,
    config: AcceleratorConfig | None = None,
    *,
    ema: EMA | None = None,
) -> TrainingPlan:
    """Measure what a whole update on `batch` needs, and find the cheapest way to fit a budget.

    It runs `forward_fn` a few times, in far less memory than it predicts, and leaves the weights,
    gradients, buffers and RNG state as they were.

    Args:
        forward_fn: As for `Accelerator.step`.
        budget: In any form of `memory_budget`. By default, the config's.
        config: The options that training will have.
        ema: An EMA whose memory counts too.

    Raises:
        ValueError: If the budget cannot be met. It names the smallest that would do.
    """
    _model.check_initialised(model, "measure")
    with recompute.blocks_marked(recompute.blocks_to_plan(model)):
        return _C.plan(
            model,
            optimizer,
            batch,
            RepeatableForward(model, forward_fn),
            budget,
            config_or_default(config),
            ema._native if ema else None,
        )


def _mean_output(model: nn.Module) -> ForwardFn:
    call = _model.default_forward(model, has_loss_fn=False)

    def forward(model: nn.Module, batch: Any) -> Tensor:
        outputs = [each for each in _tree.tensors_of(call(model, batch)) if each.requires_grad]
        if not outputs:
            raise ValueError("no output of the model needs a gradient; pass a forward_fn")
        return outputs[0].mean()

    return forward


def find_batch_size(
    model: nn.Module,
    sample_input_fn: Callable[[int], Any],
    *,
    forward_fn: ForwardFn | None = None,
    optimizer: Optimizer | None = None,
    budget: Budget | None = None,
    max_batch_size: int | None = None,
    config: AcceleratorConfig | None = None,
    ema: EMA | None = None,
) -> int:
    """Return the largest batch size for which a whole update fits the budget.

    Like `plan`, it trains nothing and changes nothing.

    Args:
        sample_input_fn: `sample_input_fn(n)` makes a batch of `n` samples, or of all that there
            are.
        forward_fn: As for `Accelerator.step`. By default, the loss is the mean of the output.
        optimizer: The optimizer whose state counts. By default, AdamW.
        budget: In any form of `memory_budget`. By default, 90% of the free memory.
    """
    _model.check_initialised(model, "measure")
    with recompute.blocks_marked(recompute.blocks_to_plan(model)):
        return _C.find_batch_size(
            model,
            optimizer or torch.optim.AdamW(model.parameters()),
            sample_input_fn,
            RepeatableForward(model, forward_fn or _mean_output(model)),
            budget,
            config_or_default(config),
            ema._native if ema else None,
            max_batch_size,
        )
