"""A CUDA graph's results lie in memory that the next step's replay frees and writes again.

A script may keep any of them: a table that it makes at first use, a state, a loss, or the gradient
of a weight that it does not train. So all are copied out, but for the gradients that the step uses
up itself.
"""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

Compiled = Callable[..., Any]


def prepare(inputs: list[Any]) -> None:
    """torch 2.11 expects a forward graph to have run when it compiles a backward one that it cannot
    capture. What it looks for then is made here.
    """
    from torch._inductor.cudagraph_trees import get_manager

    for device in {each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda}:
        get_manager(device.index, create_if_none_exists=True)


def _with_own_gradient(input: Tensor) -> Tensor:
    alias = input.view_as(input)
    alias.register_hook(lambda gradient: None if gradient is None else gradient.clone())
    return alias


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _copies_of(aliases: list[Tensor]) -> list[Tensor]:
    """Of tensors in one memory, which they go on sharing."""
    first = next((each for each in aliases if each.requires_grad), aliases[0])
    root = first if first._base is None else first._base

    def is_view_of_root(alias: Tensor) -> bool:
        has_its_history = not alias.requires_grad or alias is root or alias._base is root
        return alias.dtype == root.dtype and has_its_history

    if len(aliases) == 1 or not all(map(is_view_of_root, aliases)):
        return [each.clone() for each in aliases]
    whole = root.as_strided((root.untyped_storage().nbytes() // root.itemsize,), (1,), 0).clone()
    return [
        (whole if each.requires_grad else whole.detach()).as_strided(
            each.shape, each.stride(), each.storage_offset()
        )
        for each in aliases
    ]


def _copied_out(outputs: Any, inputs: tuple[Any, ...]) -> list[Any]:
    """Views of the inputs are not the graph's, and stay as they are."""
    given = {_memory_of(each) for each in inputs if isinstance(each, Tensor)}
    sharers: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    for each in outputs:
        if isinstance(each, Tensor) and _memory_of(each) not in given:
            sharers[_memory_of(each)][id(each)] = each
    copies: dict[int, Tensor] = {}
    for aliases in sharers.values():
        copies.update(zip(aliases, _copies_of([*aliases.values()]), strict=True))
    return [copies.get(id(each), each) for each in outputs]


def with_own_results(compiled: Compiled, trained: Container[int]) -> Compiled:
    """`trained` has the `id` of each weight whose gradient the step uses up."""

    def needs_copy(input: Any) -> bool:
        return isinstance(input, Tensor) and input.requires_grad and id(input) not in trained

    def run(*inputs: Any) -> list[Any]:
        if torch.is_grad_enabled():
            inputs = tuple(
                _with_own_gradient(each) if needs_copy(each) else each for each in inputs
            )
        return _copied_out(compiled(*inputs), inputs)

    return run
