"""Checks Stoker against plain PyTorch on the user's own model."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stoker import _C, _surroundings, recompute
from stoker._C import AcceleratorConfig, Verification
from stoker.accelerator import ForwardFn, config_or_default

MAX_UPDATES = 4


def verify(
    model: nn.Module,
    make_optimizer: Callable[[Any], Optimizer],
    batches: Iterable[Any],
    forward_fn: ForwardFn,
    config: AcceleratorConfig | None = None,
) -> Verification:
    """Train copies of `model` for up to four updates, with and without Stoker, and compare them.

    `model` itself is left as it is. The result is printed unless `config.verbose` is off, and its
    `ok` says whether they agree.

    Args:
        make_optimizer: `make_optimizer(parameters)` builds an optimizer for a copy.
        forward_fn: As for `Accelerator.step`.
        config: The options of Stoker's side.
    """
    config = config_or_default(config)
    taken = list(itertools.islice(batches, MAX_UPDATES * config.grad_accum_steps))

    def make_copy() -> tuple[nn.Module, Optimizer, Callable[[Any], Any]]:
        twin = copy.deepcopy(model)
        blocks = recompute.blocks_for(twin, config)

        def forward(batch: Any) -> Any:
            _surroundings.keep(twin, forward_fn, batch)
            with recompute.blocks_marked(blocks):  # Only Stoker's side has a scope that asks.
                return forward_fn(twin, batch)

        return twin, make_optimizer(_Parameters(twin)), forward

    return _C.verify(make_copy, taken, config)


class _Parameters(list[nn.Parameter]):
    """A model's parameters, with the model's attributes too, for building groups by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters())
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
