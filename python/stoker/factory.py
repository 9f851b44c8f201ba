"""Makes optimizers and their schedulers by name, and from configs."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoker import _C
from stoker._C import SchedulerConfig
from stoker.optimizers import OPTIMIZERS
from stoker.schedules import LRSchedule

Parameters = nn.Module | Mapping[str, Tensor] | Iterable[Any]
DecayMask = Callable[[str, Tensor], bool] | Mapping[str, bool]
MakeOptimizer = Callable[..., Optimizer]
MakeScheduler = Callable[[Optimizer, SchedulerConfig], LRScheduler]


@dataclass
class OptimizerConfig:
    """An optimizer and its schedule as data, for `OptimizerFactory.from_config`."""

    name: str = "adamw"
    """The optimizer's name in the factory."""
    options: dict[str, Any] = field(default_factory=dict)
    """Its keyword arguments, such as `weight_decay`."""
    scheduler: SchedulerConfig | None = None
    """Its schedule. By default, the learning rate is constant."""

    def to_dict(self) -> dict[str, Any]:
        """The name and the options side by side, and the scheduler's under "scheduler"."""
        scheduler = {"scheduler": self.scheduler.to_dict()} if self.scheduler else {}
        return {"name": self.name, **self.options, **scheduler}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "OptimizerConfig":
        """Read what `to_dict` returns."""
        options = dict(values)
        name, scheduler = options.pop("name", cls.name), options.pop("scheduler", None)
        return cls(name, options, _scheduler_config(scheduler))

    def to_json(self) -> str:
        """What `to_dict` returns, as JSON text."""
        return _C.OptimizerConfig(self.name, self.options, self.scheduler).to_json()

    @classmethod
    def from_json(cls, source: str | bytes | os.PathLike[str]) -> "OptimizerConfig":
        """Read JSON text, bytes, or the file at a `pathlib.Path`."""
        native = _C.OptimizerConfig.from_json(source)
        return cls(native.name, native.options(), native.scheduler)


def _own_schedule(optimizer: Optimizer, config: SchedulerConfig) -> LRScheduler:
    return LRSchedule(optimizer, config.schedule())


class OptimizerFactory:
    """Make optimizers and their schedulers by name.

    The names are `adamw`, `lion`, `sgd`, `rmsprop`, `adafactor`, `muon` and any that you register.
    They ignore letter case, "-" and "_".
    """

    _optimizers: ClassVar[dict[str, MakeOptimizer]] = {
        optimizer._stoker_rule: optimizer for optimizer in OPTIMIZERS
    }
    _schedulers: ClassVar[dict[str, MakeScheduler]] = dict.fromkeys(
        _C.Schedule.names(), _own_schedule
    )

    @classmethod
    def create(
        cls,
        name: str,
        params: Parameters,
        scheduler_config: SchedulerConfig | Mapping[str, Any] | None = None,
        *,
        weight_decay_mask: DecayMask | None = None,
        **options: Any,
    ) -> tuple[Optimizer, LRScheduler]:
        """Return an optimizer with `options`, and its scheduler.

        Args:
            params: A model, named parameters, or anything that torch's optimizers take.
            scheduler_config: The schedule and its peak. Without it, the learning rate is constant.
            weight_decay_mask: Where decay applies: a function of a parameter's name and the
                parameter, or a mapping from each name. Those without decay get a group of their
                own.
        """
        config = _scheduler_config(scheduler_config)
        lr_option = {"lr": options["lr"]} if "lr" in options else {}
        native = _C.OptimizerConfig(name, lr_option, config)
        config = config or SchedulerConfig()
        make_optimizer = _find(cls._optimizers, "optimizer", native.plain_name())
        make_scheduler = _find(cls._schedulers, "schedule", config.scheduler_type or "constant")
        groups = _grouped(params, weight_decay_mask)
        optimizer = make_optimizer(groups, **native.options_with_learning_rate() | options)
        return optimizer, make_scheduler(optimizer, config)

    @classmethod
    def from_config(
        cls, config: OptimizerConfig, params: Parameters, weight_decay_mask: DecayMask | None = None
    ) -> tuple[Optimizer, LRScheduler]:
        """Call `create` with the config's name, options and schedule."""
        return cls.create(
            config.name,
            params,
            config.scheduler,
            weight_decay_mask=weight_decay_mask,
            **config.options,
        )

    @classmethod
    def register_optimizer(cls, name: str, make: MakeOptimizer) -> None:
        """Add an optimizer to the factory. Raises `ValueError` if the name is taken.

        `make(params, **options)` returns an optimizer, as an optimizer's class does.
        """
        _add(cls._optimizers, "optimizer", _C.OptimizerConfig(name, {}, None).plain_name(), make)

    @classmethod
    def register_scheduler(cls, name: str, make: MakeScheduler) -> None:
        """Add a schedule to the factory. Raises `ValueError` if the name is taken.

        `make(optimizer, scheduler_config)` returns a scheduler.
        """
        _add(cls._schedulers, "schedule", _C.plain_name(name), make)


def _scheduler_config(given: SchedulerConfig | Mapping[str, Any] | None) -> SchedulerConfig | None:
    if isinstance(given, Mapping):
        return SchedulerConfig.from_dict(dict(given))
    if given is not None and not isinstance(given, SchedulerConfig):
        raise TypeError(f"expected a SchedulerConfig or its dict, but got {given!r}")
    return given


def _add(registry: dict[str, Any], kind: str, name: str, make: object) -> None:
    if not callable(make):
        raise TypeError(f"the {kind} '{name}' needs a function that makes it, but got {make!r}")
    if registry.setdefault(name, make) is not make:
        raise ValueError(f"the {kind} '{name}' is registered already; choose another name")


def _find(registry: dict[str, Any], kind: str, name: str) -> Any:
    return registry.get(_C.plain_name(name)) or _C.refuse_name(kind, name, sorted(registry))


def _grouped(params: Parameters, mask: DecayMask | None) -> list[Any]:
    if isinstance(params, Tensor):
        raise TypeError("params must be a model or an iterable of tensors, but is one tensor")
    if isinstance(params, nn.Module):
        params = params.named_parameters()
    entries: list[Any] = list(params.items() if isinstance(params, Mapping) else params)
    is_named = all(isinstance(entry, tuple) for entry in entries)
    if mask is None:
        return [entry[1] for entry in entries] if is_named else entries
    if not is_named:
        raise ValueError("weight_decay_mask needs names; pass the model or its named_parameters()")
    if isinstance(mask, Mapping) and (odd := mask.keys() ^ {name for name, _ in entries}):
        raise ValueError(f"weight_decay_mask must have each parameter's name; check {sorted(odd)}")
    decay: dict[str, Any] = {"params": []}
    no_decay: dict[str, Any] = {"params": [], "weight_decay": 0.0}
    for name, parameter in entries:
        decays = mask[name] if isinstance(mask, Mapping) else mask(name, parameter)
        (decay if decays else no_decay)["params"].append(parameter)
    return [group for group in (decay, no_decay) if group["params"]]
