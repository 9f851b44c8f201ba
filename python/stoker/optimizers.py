"""Stoker's optimizers. Each is a torch optimizer that also works without an Accelerator."""

import difflib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from stoker import _C, _interrupts


@dataclass
class _Uncast:
    """Hides state from torch's loader, which would cast it to its parameter's type."""

    entries: dict[str, Any]


def _hide_state(_: Optimizer, saved: StateDict) -> StateDict:
    return {**saved, "state": {key: _Uncast(entries) for key, entries in saved["state"].items()}}


class FusedOptimizer(Optimizer):
    """The base class of Stoker's optimizers: a `torch.optim.Optimizer` with a fused step.

    Each works with or without an Accelerator, and refuses an unknown or invalid option by name.
    """

    _stoker_rule: ClassVar[str]

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, _C.rule_options(self._stoker_rule, options))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. It may have keys of its own, unless they look like a misspelt option."""
        if isinstance(param_group, dict):
            for key in param_group.keys() - self.defaults.keys():
                for meant in difflib.get_close_matches(str(key), self.defaults, 1, cutoff=0.85):
                    raise TypeError(f"unknown option '{key}'; did you mean '{meant}'?")
            _C.check_group(self._stoker_rule, self.defaults | param_group)
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Step each parameter that has a gradient. Returns what `closure` does, if given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        release = _interrupts.hold()
        try:
            _C.step_alone(self, self._stoker_rule)
        finally:
            release()
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of the state, in the saved types. Changes nothing unless all of it fits."""
        with self.register_load_state_dict_pre_hook(_hide_state):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_loading = "defaults" not in state  # Else it is being unpickled or copied.
        super().__setstate__(self._checked(**state) if is_loading else state)

    def _checked(self, state: dict[Any, Any], param_groups: list[dict[str, Any]]) -> dict[str, Any]:
        # What torch's optimizers do not save, such as state_bits, stays as it was.
        groups = [
            {name: ours[name] for name in self.defaults if name in ours} | saved
            for ours, saved in zip(self.param_groups, param_groups, strict=True)
        ]
        loaded: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for group in groups:
            _C.check_group(self._stoker_rule, group)
            for parameter in filter(state.__contains__, group["params"]):
                entries = state[parameter].entries
                _C.check_saved_state(self._stoker_rule, group, parameter, entries)
                for name, value in entries.items():
                    device = "cpu" if name == "step" else parameter.device
                    is_tensor = isinstance(value, Tensor)
                    loaded[parameter][name] = value.to(device, copy=True) if is_tensor else value
        return {"state": loaded, "param_groups": groups}


class FusedAdamW(FusedOptimizer):
    """torch's AdamW with a fused step. `options` has `amsgrad` and `maximize`.

    `state_bits=8` keeps each moment in a byte, which quarters the state.
    """

    _stoker_rule = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        state_bits: int = 32,
        **options: Any,
    ) -> None:
        options |= {"weight_decay": weight_decay, "state_bits": state_bits}
        super().__init__(params, lr=lr, betas=betas, eps=eps, **options)


class Lion(FusedOptimizer):
    """Lion, which steps by the sign of the momentum. `options` has `maximize`.

    It wants a learning rate well below AdamW's.
    """

    _stoker_rule = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay, **options)


class SGD(FusedOptimizer):
    """torch's SGD with a fused step. `options` has `maximize`."""

    _stoker_rule = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, lr=lr, momentum=momentum, dampening=dampening, **options)


class RMSProp(FusedOptimizer):
    """torch's RMSprop with a fused step. `options` has `maximize`."""

    _stoker_rule = "rmsprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        options |= {"weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(params, lr=lr, alpha=alpha, eps=eps, **options)


class Adafactor(FusedOptimizer):
    """torch's Adafactor, with a row and a column of state per matrix. `options` has `maximize`."""

    _stoker_rule = "adafactor"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        options |= {"d": d, "weight_decay": weight_decay}
        super().__init__(params, lr=lr, beta2_decay=beta2_decay, eps=eps, **options)


class Muon(FusedOptimizer):
    """torch's Muon for matrices, and AdamW for other parameters and groups with `use_muon=False`.

    AdamW takes the group's `lr` and `weight_decay`, with the options `adamw_betas` and `adamw_eps`.
    `adjust_lr_fn` is `"original"`, as by default, `"match_rms_adamw"` or `"spectral_unclamped"`.
    """

    _stoker_rule = "muon"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        options |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
        super().__init__(params, lr=lr, eps=eps, adjust_lr_fn=adjust_lr_fn, **options)


OPTIMIZERS = (FusedAdamW, Lion, SGD, RMSProp, Adafactor, Muon)
