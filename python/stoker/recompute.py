"""Activation checkpointing: a block keeps only its inputs, and is recomputed in backward."""

import functools
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from stoker import _C, _random, _surroundings, _tree

Model = TypeVar("Model", bound=nn.Module)
ModuleTypes = type[nn.Module] | Sequence[type[nn.Module]]
Forward = Callable[..., Any]
Marks = dict[str, Any]
_CONTAINERS = (nn.Sequential, nn.ModuleList)


def _is_cache(value: object) -> bool:
    cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    return isinstance(value, cache_class)


def _is_empty_cache(value: Any) -> bool:
    return _is_cache(value) and not value.get_seq_length()


def _began_with_tokens(value: Any) -> bool:
    """Whether it is a cache that had some when a block first saw it, as in prefix tuning."""
    return _is_cache(value) and bool(
        vars(value).setdefault("_stoker_first_length", value.get_seq_length())
    )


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


def _is_within_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__module__


def _checkpointed(run: Forward, values: list[Any]) -> Any:
    """torch's checkpoint would hand `run` an input that a later view has made contiguous.

    Other kernels would then serve it, and round differently.
    """
    first = [values]

    def run_as_first(*stored: Any) -> Any:
        return run(*(first.pop() if first else _tree.map_tensors(_C.disguised_again, stored)))

    stored = _tree.map_tensors(_C.undisguised, values)
    try:
        return torch.utils.checkpoint.checkpoint(run_as_first, *stored, use_reentrant=False)
    except BaseException as error:
        # A checkpoint that was stopped keeps its hooks on for as long as its frames' locals live.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == checkpoint.__module__:
                frame.clear()
        raise


def _versions(values: list[Any]) -> list[int]:
    return [
        each._version for each in values if isinstance(each, Tensor) and not each.is_inference()
    ]


def _recomputed(block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    # torch finds the devices whose generators it must replay among the positional arguments only.
    given = [_without_cache(block, value) for value in (*args, *kwargs.values())]
    count, names, versions, has_run = len(args), list(kwargs), _versions(given), False
    replay = _C.Replay([block, *given])
    replay_rng = _random.host_replay(_surroundings.generators_of(block))

    def call(*values: Any) -> Any:
        output = forward(*values[:count], **dict(zip(names, values[count:], strict=True)))
        if replay.saves_before_filling:
            torch.ones((), requires_grad=True).exp()  # A second run ends at the last save.
        return output

    def run(*values: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return replay.run_first(functools.partial(call, *values))
        with replay_rng():
            return replay.run_again(functools.partial(call, *values))

    output = _checkpointed(run, given)
    if _versions(given) != versions:
        raise ValueError(
            f"a {type(block).__name__} changes its input in place, so it cannot be run on it again "
            "to be recomputed; change a copy, or set inplace=False on its first layer"
        )
    return output


@_disable_dynamo
def _call_block(block: nn.Module, forward: Forward, always: bool, args: Any, kwargs: Any) -> Any:
    def run(is_asked_for: bool) -> Any:
        # The user's own checkpoint may run the block again when the scope is over.
        if always or (is_asked_for and not _is_within_checkpoint()):
            return _recomputed(block, forward, args, kwargs)
        return forward(*args, **kwargs)

    # A cache of earlier tokens is an input that the block changes. This tensor tells a planner so.
    caches = [torch.empty(0) for each in (*args, *kwargs.values()) if _began_with_tokens(each)]
    output = _C.call_block([*_tree.tensors_of((args, kwargs)), *caches], run)
    torch.autograd.graph.increment_version(caches)
    return output


class _NotTracedError(Exception):
    """torch.compile has met something in a block that it cannot trace."""


def _traced_and_recomputed(block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    """A compiled graph replays buffers and random draws by itself. Eager code does not."""

    def run(*values: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise _NotTracedError
        return forward(*values, **named)

    given = [None if _is_empty_cache(value) else value for value in args]
    named: Any = {name: None if _is_empty_cache(each) else each for name, each in kwargs.items()}
    if not any(map(_is_cache, [*given, *named.values()])):
        try:
            return checkpoint(run, *given, use_reentrant=False, **named)
        except _NotTracedError:
            pass
    return _call_block(block, forward, True, args, kwargs)


def _block_forward(
    block: nn.Module,
    forward: Forward,
    always: bool,
    traced: bool | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Compiled code cannot ask the scope, so `traced` says whether to recompute there. With None,
    the block breaks the graph.
    """
    if torch.compiler.is_compiling() and traced is not None:
        if (traced or always) and torch.is_grad_enabled():
            return _traced_and_recomputed(block, forward, args, kwargs)
    elif _C.wants_blocks() or (always and torch.is_grad_enabled()):
        return _call_block(block, forward, always, args, kwargs)
    return forward(*args, **kwargs)


def _blank(base: Any) -> nn.Module:
    """Pickled models name this function."""
    return object.__new__(_as_block(base))


@functools.cache
def _as_block(base: Any) -> type[nn.Module]:
    """A subclass, where a wrapper would change the state dict's keys."""

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        always, traced = self._always_recomputed, self._recomputed_if_compiled
        plain = functools.partial(base.forward, self)
        return _block_forward(self, plain, always, traced, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return (_blank, (base,), *base.__reduce_ex__(self, protocol)[2:])

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_always_recomputed": False,
        "_recomputed_if_compiled": None,
        "__module__": base.__module__,
    }
    if initialised := getattr(base, "cls_to_become", None):  # A lazy layer changes its class.
        members["cls_to_become"] = _as_block(initialised)
    return type(base.__name__, (base,), members)


def _class_as_block(block: nn.Module) -> type[nn.Module]:
    """torch expects a parametrised layer's own class to stay on top."""
    kind: Any = type(block)
    if not parametrize.is_parametrized(block):
        return _as_block(kind)
    return type(kind.__name__, (_as_block(kind.__bases__[0]),), dict(vars(kind)))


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
    return blocks


def marked_blocks(model: nn.Module) -> list[nn.Module]:
    """Those of `apply_activation_checkpointing`."""
    return [module for module in model.modules() if hasattr(module, "_always_recomputed")]


def blocks_to_plan(model: object) -> list[nn.Module]:
    """A plan makes do with a model that has none."""
    with suppress(ValueError):
        return marked_blocks(model) or find_blocks(model) if isinstance(model, nn.Module) else []
    return []


def blocks_for(model: object, config: _C.AcceleratorConfig) -> list[nn.Module]:
    """Those that an Accelerator with this config may recompute."""
    if not isinstance(model, nn.Module):
        return []
    if config.gradient_checkpointing:
        return marked_blocks(model) or find_blocks(model)
    return marked_blocks(model) if config.memory_budget is None else blocks_to_plan(model)


def _is_patched_forward(forward: object) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _block_forward


def _unmarked_state(block: nn.Module, own_forward: Forward | None) -> Any:
    state = type(block).__getstate__(block)
    if not isinstance(state, dict):
        return state
    state = {name: each for name, each in state.items() if name not in ("forward", "__getstate__")}
    return state | {"forward": own_forward} if own_forward else state


def _marks_for(block: nn.Module, traced: bool | None, kept: dict[int, Marks]) -> Marks:
    if hasattr(type(block), "_always_recomputed"):
        return {} if traced is None else {"_recomputed_if_compiled": traced}
    if _is_patched_forward(own_forward := vars(block).get("forward")):
        return {}
    plain = block.forward
    if (marks := kept.get(id(block))) and marks["forward"].__wrapped__ == plain:
        return marks
    if isinstance(plain, MethodType):  # torch.compile would start again for each new bound method.
        plain = functools.partial(plain.__func__, plain.__self__)
    forward = functools.partial(_block_forward, block, plain, False, traced)
    vars(forward)["__wrapped__"] = block.forward  # For `inspect.signature`.
    for_copies = functools.partial(_unmarked_state, block, own_forward)
    marks = kept[id(block)] = {"forward": forward, "__getstate__": for_copies}
    return marks


def blocks_marked(
    blocks: list[nn.Module], traced: bool | None = None, kept: dict[int, Marks] | None = None
) -> _C.LentEntries:
    """Within this context, and no longer, they are recomputed wherever a scope asks for that.

    `kept` holds the marks for the next call with the same `traced`, since torch 2.11 compiles again
    whenever a forward that it has traced is freed.
    """
    kept = {} if kept is None else kept
    return _C.LentEntries([(vars(block), _marks_for(block, traced, kept)) for block in blocks])


def apply_activation_checkpointing(model: Model, module_types: ModuleTypes = ()) -> Model:
    """Recompute the modules of these types in the backward pass, and not keep their activations.

    By default those are the model's repeated blocks. The model is changed in place and returned,
    and its state dict keeps its keys. Gradients, buffers and RNG state are exactly a plain run's.
    """
    blocks = find_blocks(model, module_types)
    for block in blocks:
        if "forward" in vars(block) and not _is_patched_forward(block.forward):
            raise ValueError(
                f"a {type(block).__name__}'s forward was replaced on the instance, so it cannot "
                "be recomputed; replace it afterwards"
            )
    for block in blocks:
        if not hasattr(type(block), "_always_recomputed"):
            block.__class__ = _class_as_block(block)
        vars(block)["_always_recomputed"] = True
    return model
