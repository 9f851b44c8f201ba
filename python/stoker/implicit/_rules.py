"""Which function computes an op directly on implicit values."""

import inspect
import sys
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import _C

Function = TypeVar("Function", bound=Callable[..., Any])


class Implicit:
    """What rules are for: the base of `ArrayValue`."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    signature: inspect.Signature
    kinds: dict[str, tuple[type, ...]]
    """What each annotated parameter takes."""

    @property
    def is_specific(self) -> bool:
        named = {kind for kinds in self.kinds.values() for kind in kinds} - {Implicit}
        return any(issubclass(kind, Implicit) for kind in named)

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError:
            return False
        return all(isinstance(given[name], self.kinds[name]) for name in given.keys() & self.kinds)


_rules: defaultdict[Any, list[Rule]] = defaultdict(list)


def register(op: Any) -> Callable[[Function], Function]:
    """Makes the decorated function a rule for `op`: a function of torch's, a method, or a name.

    `torch.mul`, `Tensor.mul` and `*` are one op. A rule gets the op's arguments, with implicit
    values as themselves. It is tried if they fit its signature and annotations, and may still
    return `NotImplemented`. Rules that name an `ArrayValue` class go first, the latest first.
    """
    aliases = _aliases(op)

    def add(function: Function) -> Function:
        rule = _rule_of(function, sys._getframe(1).f_locals)
        for alias in aliases:
            _rules[alias].insert(0, rule)
            _rules[alias].sort(key=lambda rule: not rule.is_specific)
        return function

    return add


def rules_for(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    return (rule.function for rule in _rules.get(op, ()) if rule.takes(args, kwargs))


def _rule_of(function: Callable[..., Any], local_names: dict[str, Any]) -> Rule:
    signature = inspect.signature(function)
    if next(iter(signature.parameters), None) == "primitive":
        raise TypeError(
            f"a rule gets only the op's arguments, but this one takes {signature}; "
            "remove `primitive`"
        )
    hints = typing.get_type_hints(function, localns=dict(local_names))
    kinds = {
        name: _classes_in(hints[name])
        for name, parameter in signature.parameters.items()
        if name in hints and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    return Rule(function, signature, kinds)


_ACCEPTED: dict[Any, tuple[type, ...]] = {
    Any: (object,),
    float: (float, int),
    Tensor: (Tensor, Implicit),
}


def _classes_in(hint: Any) -> tuple[type, ...]:
    origin = typing.get_origin(hint) or hint
    if origin in (typing.Union, types.UnionType):
        return tuple(kind for member in typing.get_args(hint) for kind in _classes_in(member))
    return _ACCEPTED.get(origin) or (origin if isinstance(origin, type) else object,)


def _aliases(op: Any) -> set[Any]:
    """All that may reach `__torch_function__` for a call of `op`."""
    if isinstance(op, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return {op} | _ops_named(op.__name__.partition(".")[0])
    if isinstance(op, str):
        return _ops_named(op) or _refuse(op)
    if not hasattr(op, "__name__"):
        raise TypeError(f"expected a function of torch's or its name, but got {op!r}")
    same_name = _ops_named(op.__name__)
    return same_name if op in same_name else {op}


# Other ops of the same name order their arguments differently.
_REORDERED = {"where": torch.where} | {
    name: getattr(F, name) for name in ("batch_norm", "embedding", "embedding_bag", "instance_norm")
}


def _ops_named(name: str) -> set[Any]:
    name = name.removeprefix("__").removesuffix("__").replace("truediv", "div")
    if name in _REORDERED:
        return {_REORDERED[name]}
    operator = "__truediv__" if name == "div" else f"__{name}__"
    places = (torch, name), (F, name), (Tensor, name), (Tensor, operator)
    found = (getattr(owner, key, None) for owner, key in places)
    return {each for each in found if callable(each) or inspect.isdatadescriptor(each)}


def _refuse(name: str) -> NoReturn:
    nearest = _C.nearest_name(name, [*dir(Tensor), *dir(F)])
    raise ValueError(f"torch has no op called '{name}'; did you mean '{nearest}'?")
