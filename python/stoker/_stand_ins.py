"""Puts Stoker's kernels behind torch's own optimizers and `clip_grad_norm_`.

What is replaced are the pure functions at the bottom, which torch looks up at each call. So
closures, hooks, schedulers, subclasses and names that were imported earlier all work as before.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stoker import _C, _optimizer

Function = Callable[..., Any]
_USUAL_OPTIONS = {"error_if_nonfinite", "foreach"}


@dataclass(frozen=True)
class _Step:
    """The function by which an optimizer steps a group: `(params, grads, *lists, **options)`."""

    rule: str
    states: tuple[int, ...]
    """Where the lists have each of the rule's states."""
    counts_steps: bool = True
    """If so, the last list has the counts."""
    pairs: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Options that the function takes in two parts."""

    def __call__(self, torchs: Function, *lists: list[Any], **options: Any) -> None:
        if not self._try_fused(lists, options):
            torchs(*lists, **options)

    def _try_fused(self, lists: tuple[list[Any], ...], options: dict[str, Any]) -> bool:
        if len(lists) != 2 + len(self.states) + self.counts_steps:
            return False
        parameters, gradients, *rest = lists
        joined = dict(options)
        for name, parts in self.pairs.items():
            joined[name] = tuple(joined.pop(part, None) for part in parts)
        states = [rest[place] for place in self.states]
        steps = rest[-1] if self.counts_steps else []
        return _C.step_group(self.rule, parameters, gradients, states, steps, joined)


def _total_norm(
    torchs: Function, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    options = dict(zip(("error_if_nonfinite", "foreach", "dtype"), args, strict=False)) | kwargs
    is_usual = type(tensors) is list and norm_type == 2 and options.keys() <= _USUAL_OPTIONS
    norm = _C.try_norm(tensors) if is_usual else None
    if norm is not None and (not options.get("error_if_nonfinite") or norm.isfinite()):
        return norm
    return torchs(tensors, norm_type, *args, **kwargs)


def _clip(
    torchs: Function,
    parameters: Any,
    max_norm: float,
    total_norm: Tensor,
    *args: Any,
    **kwargs: Any,
) -> None:
    if type(parameters) is list and type(total_norm) is Tensor:
        gradients = [each.grad for each in parameters if each.grad is not None]
        if _C.try_to_clip(gradients, total_norm, float(max_norm)):
            return
    torchs(parameters, max_norm, total_norm, *args, **kwargs)


_STAND_INS: dict[tuple[str, str], Function] = {
    ("torch.optim.adam", "adam"): _Step("adamw", (0, 1, 2), pairs={"betas": ("beta1", "beta2")}),
    ("torch.optim.sgd", "sgd"): _Step("sgd", (0,), counts_steps=False),
    ("torch.optim.rmsprop", "rmsprop"): _Step("rmsprop", (0, 2, 1)),
    ("torch.optim._adafactor", "adafactor"): _Step(
        "adafactor", (0, 1, 2), pairs={"eps": ("eps1", "eps2")}
    ),
    ("torch.optim._muon", "muon"): _Step("muon", (0,), counts_steps=False),
    ("torch.nn.utils.clip_grad", "_get_total_norm"): _total_norm,
    ("torch.nn.utils.clip_grad", "_clip_grads_with_norm_"): _clip,
    # The same two by their public names, which Accelerate calls.
    ("torch.nn.utils", "get_total_norm"): _total_norm,
    ("torch.nn.utils", "clip_grads_with_norm_"): _clip,
}


def _in_front_of(torchs: Function, stand_in: Function) -> Function:
    @functools.wraps(torchs)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _optimizer.is_engine_stepping():
            return torchs(*args, **kwargs)
        return stand_in(torchs, *args, **kwargs)

    return call


def _places() -> Iterable[tuple[dict[str, Any], dict[str, Function]]]:
    for (module, name), stand_in in _STAND_INS.items():
        names = vars(sys.modules[module])
        yield names, {name: _in_front_of(names[name], stand_in)}


def install() -> _C.LentEntries:
    """Until the result is closed."""
    return _C.LentEntries(list(_places()))
