"""What every integration calls from its library's hooks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stoker import _C, _compile, _model, _optimizer, _tree, recompute
from stoker._types import StrPath
from stoker.enabling import enable
from stoker.report import Report, report_of


def obstacle_in(model: nn.Module) -> str | None:
    """What in a model, or in its wrapper, a budget cannot plan for."""
    devices = sorted({str(each.device) for each in model.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        return f"a model on {' and '.join(devices)}"
    if isinstance(model, nn.DataParallel):
        return "DataParallel"
    if isinstance(model, DistributedDataParallel) and model.gradient_as_bucket_view:
        return "gradient_as_bucket_view"
    if any(type(each).__name__ == "DTensor" for each in model.parameters()):
        return "a sharded model"
    if _compile.is_compiled(model):
        return "torch.compile"
    return None


def _bytes_of(tensor: Tensor) -> int:
    """A sparse or expanded tensor takes less than its shape says."""
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class Attachment:
    """What `attach` leaves as `trainer.stoker`."""

    def __init__(self, memory_budget: int | str | None, spill_dir: StrPath | None) -> None:
        if spill_dir is not None and memory_budget is None:
            raise ValueError(f"spill_dir={spill_dir!r} has no use without a memory_budget")
        self._arguments = memory_budget, spill_dir
        folder = None if spill_dir is None else os.fspath(spill_dir)
        config = _C.AcceleratorConfig(memory_budget=memory_budget, spill_dir=folder)
        self._budget = None if memory_budget is None else _C.LoopBudget(config)
        with enable() as self._usage:
            pass
        self._is_in_call = False
        self._device = torch.device("cpu")
        self._pass = ExitStack()
        self._trained: tuple[nn.Module, Optimizer] | None = None
        self._blocks: list[nn.Module] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer is pickled for the processes that it spawns."""
        return Attachment, self._arguments

    def report(self) -> Report:
        """What has run on Stoker's kernels, what was left to torch, and any budget's plan."""
        return report_of(*self._usage._native.report(self._budget))

    @property
    def has_budget(self) -> bool:
        """Whether it was given a `memory_budget`."""
        return self._budget is not None

    def refusal(self, obstacle: str) -> ValueError:
        """The error for a budget that `obstacle` rules out.

        :meta private:
        """
        return ValueError(
            f"memory_budget={self._arguments[0]!r} cannot be kept with {obstacle}; "
            "do without one or the other"
        )

    @contextmanager
    def call(self, model: nn.Module, device: torch.device) -> Iterator[None]:
        """Around all that the trainer does to train, evaluate or predict. Calls may nest.

        :meta private:
        """
        with ExitStack() as call:
            if not self._is_in_call:
                self._is_in_call = True
                call.callback(setattr, self, "_is_in_call", False)
                call.enter_context(enable())
                if self._budget:
                    call.callback(self._budget.leave)
                    self._device = device
                    self._budget.enter(device, _C.estimate_model_memory(model))
                call.callback(self._pass.close)
            yield

    def begin_pass(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        batch: Any,
        *,
        accumulates: bool,
        is_resumed: bool,
    ) -> None:
        """Before a training batch's forward pass. `model` has any wrapper on.

        `accumulates` says that a forward pass may find gradients in place.

        :meta private:
        """
        self.abandon_pass()
        if not self._budget:
            return
        if self._trained != (model, optimizer):
            self._check(model, optimizer)
            trained = (each for each in model.parameters() if each.requires_grad)
            is_parallel = isinstance(model, DistributedDataParallel)
            buckets = sum(each.nbytes for each in trained) if is_parallel else 0
            self._budget.train(model, optimizer, buckets, accumulates, is_resumed)
            self._trained, self._blocks = (model, optimizer), recompute.blocks_to_plan(model)
        self._budget.begin_pass(sum(map(_bytes_of, _tree.tensors_of(batch))), len(optimizer.state))
        self._pass.callback(self._budget.abandon_pass)
        self._pass.enter_context(recompute.blocks_marked(self._blocks))

    def end_forward(self) -> None:
        """:meta private:"""
        if self._budget:
            self._budget.end_forward()

    def end_pass(self) -> None:
        """After its backward pass.

        :meta private:
        """
        with self._pass:
            if self._budget:
                self._budget.end_pass()

    def abandon_pass(self) -> None:
        """:meta private:"""
        self._pass.close()

    def _check(self, model: nn.Module, optimizer: Optimizer) -> None:
        if obstacle := obstacle_in(model):
            raise self.refusal(obstacle)
        place = next((each.device for each in model.parameters()), self._device)
        if place.type != self._device.type or (place.index or 0) != (self._device.index or 0):
            raise self.refusal(f"a model on {place} in a trainer on {self._device}")
        if hasattr(optimizer, "consolidate_state_dict"):
            raise self.refusal(f"{type(optimizer).__name__}, which shards its state")
        if _optimizer.needs_closure(optimizer):
            raise self.refusal(f"{type(optimizer).__name__}, which evaluates the loss again")
        _model.check_initialised(model, "measure")
