"""Leaves a language model's head and its loss out of a compiled graph.

Run as they are, in the step's scope, they never store the logits and skip the ignored rows. The
host can then wait for the number of those, which it could not do within a CUDA graph.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from stoker import _C

Compiled = Callable[..., Any]

_PLACE_OF_INPUT = {"linear": 0, "matmul": 0, "addmm": 1}
_LOSSES = {"cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd"}
_KEEP_LOGITS_DEFERRED = {
    *("add", "clone", "contiguous", "flatten", "float", "getattr", "getitem", "log_softmax"),
    *("mT", "movedim", "narrow", "numpy_T", "permute", "reshape", "squeeze", "to", "transpose"),
    *("type_as", "view"),
}
_MOST_EAGER_NODES = 100
"""Enough for a loss with a few further terms."""


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if "call" in node.op else node.op


def _example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _sizes_of(tensor: Tensor) -> list[int]:
    """Those of this call. Reading a symbolic size itself would fix it."""
    sizes: Any = tensor.shape
    return [size if isinstance(size, int) else size.node.hint or 0 for size in sizes]


def _is_wide_layer(node: fx.Node) -> bool:
    place = _PLACE_OF_INPUT.get(_name_of(node), len(node.args))
    input = _example_of(node.args[place]) if place < len(node.args) else None
    logits = _example_of(node)
    if not (isinstance(input, Tensor) and isinstance(logits, Tensor) and logits.dim() >= 2):
        return False
    *rows, classes = _sizes_of(logits)
    features = _sizes_of(input)[-1]
    return logits.requires_grad and _C.may_be_head(math.prod(rows), features, classes, input.is_cpu)


def _reaches_loss(node: fx.Node) -> bool:
    """By ops that logits can go through without being stored."""
    return any(
        _name_of(user) in _LOSSES
        or (_name_of(user) in _KEEP_LOGITS_DEFERRED and _reaches_loss(user))
        for user in node.users
    )


def cut_off_head(module: fx.GraphModule) -> Callable[[Compiled], Compiled] | None:
    """Takes a head and all that follows it out of `module`, if it ends in one.

    Returns what makes the whole again, from the rest once that is compiled.
    """
    graph = module.graph
    last = list(graph.nodes)[-_MOST_EAGER_NODES:]
    head = next((node for node in last if _is_wide_layer(node) and _reaches_loss(node)), None)
    if head is None:
        return None
    cut = last[last.index(head) :]
    used = dict.fromkeys(each for node in cut for each in node.all_input_nodes if each not in cut)
    autocasts = sorted(node for node in used if node.target is _enter_autocast)
    carried = [node for node in used if node.op != "placeholder" and node not in autocasts]
    can_be_carried = all(isinstance(_example_of(node), (Tensor, torch.SymInt)) for node in carried)
    if not can_be_carried or any(node.op in ("get_attr", "placeholder") for node in cut):
        return None

    eager = fx.Graph()
    inputs = [*graph.find_nodes(op="placeholder"), *carried]
    copies = {node: eager.placeholder(f"input_{place}") for place, node in enumerate(inputs)}
    for node in [*autocasts, *cut]:
        copies[node] = eager.node_copy(node, copies.__getitem__)
    tail = fx.GraphModule(module, eager)

    for node in reversed(cut):
        graph.erase_node(node)
    for node in reversed(autocasts):
        graph.call_function(_exit_autocast, (node,))
    graph.output(tuple(carried))
    module.recompile()
    return lambda body: lambda *inputs: tail(*inputs, *body(*inputs))
