"""DDP's buckets, which decide the order in which the ranks' gradients are summed.

DDP lays them out anew after a process's first step. A resumed run must have that layout from its
own first step, since three or more numbers have different sums in different orders.
"""

import warnings
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stoker import _C

Layout = list[list[str]]


def _ddp_in(model: nn.Module) -> Any:
    wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
    return next((each for each in wrappers if hasattr(each, "reducer")), None)


def _present_layout(ddp: Any) -> Layout:
    names = {parameter: name for name, parameter in ddp.module.named_parameters()}
    return [[names[each] for each in bucket] for bucket in _C.buckets_of(ddp.reducer)]


def next_layout(model: nn.Module) -> Layout | None:
    """That of the coming step, once DDP has settled on one. All ranks must call this."""
    if (ddp := _ddp_in(model)) is None:
        return None
    ddp.reducer._rebuild_buckets()  # As the next forward pass would.
    return None if _C.will_rebuild_buckets(ddp.reducer) else _present_layout(ddp)


def restore(model: nn.Module, layout: Layout | None) -> None:
    """All ranks must call this. A script that now trains other weights keeps DDP's own layout."""
    if (ddp := _ddp_in(model)) is None:
        return
    if layout is None:
        if ddp.static_graph and ddp.process_group.size() > 2:
            warnings.warn(
                "The checkpoint is from before DDP's static_graph had settled on its buckets, so "
                "the resumed run may differ from the unbroken one by rounding.",
                stacklevel=2,
            )
        return
    reduced = {name for bucket in _present_layout(ddp) for name in bucket}
    if reduced != {name for bucket in layout for name in bucket}:
        return
    # DDP rebuilds only once. That is used up here, so that the saved layout stays.
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    in_order = (name for name, _ in ddp.module.named_parameters() if name in reduced)
    indices = {name: index for index, name in enumerate(in_order)}
    _C.set_buckets(ddp.reducer, [[indices[name] for name in bucket] for bucket in layout])
