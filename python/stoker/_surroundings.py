"""The modules and RNGs that a function can reach, for forward passes that are undone or replayed.

The engine sees what any op writes to or draws from. Python's attributes and generators it does not.
"""

import argparse
import functools
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from stoker import _C, _random

_LONGEST_SEARCHED = 256
"""A longer container holds data."""
_OPAQUE = sys.stdlib_module_names | {"torch", "numpy"}


def _package_of(name: object) -> str:
    return str(name).partition(".")[0]


def _is_library(name: object) -> bool:
    """Whether the Python module of this name is no part of the program's own code."""
    file = getattr(sys.modules.get(str(name)), "__dict__", {}).get("__file__")
    return _package_of(name) in _OPAQUE or _package_of(name) == "stoker" or "-packages" in str(file)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _named_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not assigned yet.
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    if _is_library(function.__globals__.get("__name__")):
        return
    names = _names_in(function.__code__)
    for name in names & function.__globals__.keys():
        yield (value := function.__globals__[name])
        if type(value) is ModuleType and not _is_library(value.__name__):
            yield from (vars(value)[each] for each in names & vars(value).keys())


def _referents_of(value: Any) -> Iterable[Any]:
    """Goes by the true type, so that no proxy or lazy object is evaluated."""
    kind = type(value)
    if kind is FunctionType:
        return _named_by(value)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
        return getattr(value, "__self__", None), getattr(value, "__func__", None)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if issubclass(kind, dict):
        return list(dict.values(value)) if dict.__len__(value) <= _LONGEST_SEARCHED else ()
    if kind in (list, tuple, set, deque):
        return list(value) if len(value) <= _LONGEST_SEARCHED else ()
    if issubclass(kind, type):
        return () if _is_library(value.__module__) else (*vars(value).values(), *value.__bases__)
    if issubclass(kind, nn.Module):
        return kind, *vars(value).values(), *value.children()
    is_namespace = kind in (SimpleNamespace, argparse.Namespace)
    if issubclass(kind, ModuleType) or (
        _package_of(kind.__module__) in _OPAQUE and not is_namespace
    ):
        return ()
    with suppress(AttributeError):
        return kind, *object.__getattribute__(value, "__dict__").values()
    return (kind,)


def _reachable(*roots: Any) -> list[Any]:
    found: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        if id(value := waiting.pop()) not in found:
            found[id(value)] = value
            waiting.extend(_referents_of(value))
    return list(found.values())


def _generators_among(values: list[Any]) -> _random.Generators:
    return {
        str(id(value)): value
        for value in values
        if issubclass(kind := type(value), random.Random)
        or _package_of(kind.__module__) in ("torch", "numpy")
        if _random.is_own_generator(value)
    }


class _Found(NamedTuple):
    other_modules: weakref.WeakSet[nn.Module]
    optimizers: weakref.WeakSet[Optimizer]
    generators: _random.Generators


_of_models: weakref.WeakKeyDictionary[nn.Module, dict[object, _Found]] = weakref.WeakKeyDictionary()
_of_blocks: weakref.WeakKeyDictionary[nn.Module, _random.Generators] = weakref.WeakKeyDictionary()


def _search(model: nn.Module, function: Callable[..., Any]) -> _Found:
    values = _reachable(model, function)
    modules = {value for value in values if issubclass(type(value), nn.Module)}
    optimizers = weakref.WeakSet(value for value in values if issubclass(type(value), Optimizer))
    others = weakref.WeakSet(modules - {*model.modules()})
    return _Found(others, optimizers, _generators_among(values))


def keep(model: nn.Module, function: Callable[..., Any], batch: Any) -> None:
    """`function` is about to run on `batch`. If the engine undoes that, these go back too.

    Searching takes milliseconds, so it is done again only when memory is measured.
    """
    if not _C.has_forward_snapshot():
        return
    if _C.is_measuring() or model not in _of_models:
        _of_models[model] = {}
    known, code = _of_models[model], getattr(function, "__code__", type(function))
    if code not in known:
        known[code] = _search(model, function)
    modules, optimizers, generators = known[code]
    restore = functools.partial(_random.set_states, generators, _random.states_of(generators))
    _C.add_to_forward_snapshot([*modules, *(each.state for each in optimizers), batch], restore)


def generators_of(block: nn.Module) -> _random.Generators:
    if block not in _of_blocks:
        _of_blocks[block] = _generators_among(_reachable(block))
    return _of_blocks[block]
