"""Recomputation: a block keeps only its inputs, and runs again when backward needs the rest."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils.checkpoint import checkpoint

from stoker import _C, _random, _tree

Model = TypeVar("Model", bound=nn.Module)
ModuleTypes = type[nn.Module] | Sequence[type[nn.Module]]
_CONTAINERS = (nn.Sequential, nn.ModuleList)


class _FirstBuffers:
    """Gives each later run copies of the buffers as the first run found them."""

    def __init__(self, block: nn.Module) -> None:
        self._first: list[tuple[dict[str, Any], str, Tensor]] = [
            (module._buffers, name, buffer.clone())
            for module in block.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
            and not nn.parameter.is_lazy(buffer)
            and buffer.numel() * buffer.element_size() <= _C.LARGEST_REPLAYED_BUFFER
        ]

    def __enter__(self) -> None:
        self._present = [buffers[name] for buffers, name, _ in self._first]
        for buffers, name, first in self._first:
            buffers[name] = first.clone()

    def __exit__(self, *_: object) -> None:
        for (buffers, name, _first), present in zip(self._first, self._present, strict=True):
            buffers[name] = present


def _is_cache(value: object) -> bool:
    cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return isinstance(value, cache_class)


def _is_empty_cache(value: Any) -> bool:
    return _is_cache(value) and not value.get_seq_length()


def _without_cache(block: nn.Module, value: Any) -> Any:
    """Hugging Face's layers append to their cache, and would do so twice. Training needs none."""
    if not _is_cache(value):
        return value
    withheld_from = vars(value).setdefault("_stoker_withheld_from", set())
    if value.get_seq_length() or id(block) in withheld_from:
        raise ValueError(
            "a recomputed block was given a key-value cache of earlier tokens, which it "
            "would fill twice; train without past_key_values, or without recomputation"
        )
    withheld_from.add(id(block))
    return None


def _recomputed(block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    buffers, names, has_run = _FirstBuffers(block), list(kwargs), False
    draws = _random.host_replay()

    def run(*values: Any) -> Any:
        nonlocal has_run
        with buffers if has_run else nullcontext(), draws() if has_run else nullcontext():
            has_run = True
            first = len(values) - len(names)
            return forward(block, *values[:first], **dict(zip(names, values[first:], strict=True)))

    # torch finds the devices whose generators it must replay among the positional arguments only.
    given = [_without_cache(block, value) for value in (*args, *kwargs.values())]
    return checkpoint(run, *given, use_reentrant=False)


@_disable_dynamo
def _call_block(block: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    call, is_recomputed = _C.enter_block(_tree.tensors_of((args, kwargs)))
    with closing(call):
        if is_recomputed or block._always_recomputed:
            return _recomputed(block, forward, args, kwargs)
        return forward(block, *args, **kwargs)


class _NotTracedError(Exception):
    """torch.compile has met something in a block that it cannot trace."""


def _traced_and_recomputed(block: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A compiled graph replays buffers and random draws by itself. Eager code does not."""

    def run(*values: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise _NotTracedError
        return forward(block, *values, **named)

    given = [None if _is_empty_cache(value) else value for value in args]
    named: Any = {name: None if _is_empty_cache(each) else each for name, each in kwargs.items()}
    if not any(map(_is_cache, [*given, *named.values()])):
        try:
            return checkpoint(run, *given, use_reentrant=False, **named)
        except _NotTracedError:
            pass
    return _call_block(block, forward, args, kwargs)


def _blank(base: Any) -> nn.Module:
    return object.__new__(_as_block(base))


@functools.cache
def _as_block(base: Any) -> type[nn.Module]:
    """A subclass, where a wrapper would change the state dict's keys."""

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self._recomputed_if_compiled is not None:
            if (
                self._recomputed_if_compiled or self._always_recomputed
            ) and torch.is_grad_enabled():
                return _traced_and_recomputed(self, base.forward, args, kwargs)
        elif _C.wants_blocks() or (self._always_recomputed and torch.is_grad_enabled()):
            return _call_block(self, base.forward, args, kwargs)
        return base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return (_blank, (base,), *base.__reduce_ex__(self, protocol)[2:])

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_always_recomputed": False,
        "_recomputed_if_compiled": None,
        "__module__": base.__module__,
    }
    return type(base.__name__, (base,), members)


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _repeated(model: nn.Module) -> set[nn.Module]:
    """The members of lists that have layers within them, and whose class occurs more than once."""
    members = [
        member
        for container in model.modules()
        if isinstance(container, _CONTAINERS)
        for member in container
        if next(member.children(), None) is not None and _can_be_called(member)
    ]
    counts = Counter(type(member).__name__ for member in members)
    repeated = {member for member in members if counts[type(member).__name__] > 1}
    # A Sequential of blocks is a stage, and not a block itself.
    return {
        member
        for member in repeated
        if not (isinstance(member, nn.Sequential) and repeated & {*member})
    }


def _outermost(module: nn.Module, chosen: set[nn.Module]) -> Iterator[nn.Module]:
    if module in chosen:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, chosen)


def find_blocks(model: nn.Module, module_types: ModuleTypes = ()) -> list[nn.Module]:
    """The modules of these types, or else the repeated ones, but for those within others."""
    types = (module_types,) if isinstance(module_types, type) else tuple(module_types)
    if not all(isinstance(each, type) and issubclass(each, nn.Module) for each in types):
        raise TypeError(f"module_types must be classes of modules, but got {module_types!r}")
    chosen = (
        {each for each in model.modules() if isinstance(each, types)} if types else _repeated(model)
    )
    blocks = list(dict.fromkeys(_outermost(model, chosen)))
    if not blocks:
        wanted = " or ".join(each.__name__ for each in types) or "repeated blocks"
        present = sorted({type(each).__name__ for each in model.modules()})
        raise ValueError(
            f"the model has no {wanted} to recompute; pass apply_activation_checkpointing the "
            f"module_types to use, from {present}"
        )
    for block in blocks:
        if not _can_be_called(block):
            raise ValueError(
                f"a {type(block).__name__} has no forward to recompute; name its layers' types"
            )
        if "forward" in vars(block):
            raise ValueError(
                f"a {type(block).__name__}'s forward was replaced on the instance, so it cannot "
                "be recomputed; replace it afterwards"
            )
    return blocks


def mark(blocks: list[nn.Module]) -> None:
    """Have them recomputed wherever an Accelerator's scope asks for that."""
    for block in blocks:
        if not hasattr(block, "_always_recomputed"):
            plain: Any = type(block)
            block.__class__ = _as_block(plain)


def marked_blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "_always_recomputed")]


def tell_compiler(model: nn.Module, recomputes: bool | None) -> None:
    """Compiled code cannot ask the scope, so blocks are told. With None, they break its graph."""
    for block in marked_blocks(model):
        vars(block)["_recomputed_if_compiled"] = recomputes


def blocks_to_plan(model: object) -> list[nn.Module]:
    """A plan makes do with a model that has none."""
    with suppress(ValueError):
        return marked_blocks(model) or find_blocks(model) if isinstance(model, nn.Module) else []
    return []


@contextmanager
def blocks_marked(model: nn.Module) -> Iterator[None]:
    classes = {block: type(block) for block in blocks_to_plan(model)}
    mark(list(classes))
    try:
        yield
    finally:
        for block, plain in classes.items():
            block.__class__ = plain


def apply_activation_checkpointing(model: Model, module_types: ModuleTypes = ()) -> Model:
    """Have modules of these types, or by default the repeated blocks, recomputed for backward.

    The model is changed in place, and its state dict's keys are not. Gradients, buffers and random
    state are exactly a plain run's.
    """
    blocks = find_blocks(model, module_types)
    mark(blocks)
    for block in blocks:
        vars(block)["_always_recomputed"] = True
    return model
