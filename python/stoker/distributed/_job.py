"""Tells the engine what only Python's torch.distributed knows."""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stoker import _C


def _nccl(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


@functools.cache
def _offer_nccl() -> None:
    if dist.is_nccl_available():
        _C.use_backend(torch.device("cuda"), _nccl)


def join_process_group() -> None:
    """If the program has a process group, take the ranks and rendezvous store from it."""
    if not dist.is_available():
        return
    _offer_nccl()
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        _C.use_store(store, dist.get_rank(), dist.get_world_size())
    else:
        _C.forget_store()
