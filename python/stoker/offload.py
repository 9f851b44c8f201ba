"""Offloading of tensors and models: from a GPU to RAM, and from the CPU to the disk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stoker import _C, _model
from stoker._types import Budget, Device, StrPath


class RAMVRAM:
    """A store that keeps its most recently used tensors on the device, and offloads the rest.

    A GPU offloads to RAM and then the disk, and the CPU to the disk. An unknown id is a `KeyError`.

    Args:
        max_vram_percent: The limit, in percent of the device's memory.
        pin_memory: Whether a GPU's tensors may go to pinned RAM.
        budget: The limit in any form of `memory_budget`. It replaces the percentage.
        spill_dir: The directory for tensors offloaded to disk.
        ram_budget: What a GPU may put in RAM before it uses the disk.
    """

    def __init__(
        self,
        device: Device = "cuda",
        max_vram_percent: float = 85,
        pin_memory: bool = True,
        *,
        budget: Budget | None = None,
        spill_dir: StrPath | None = None,
        ram_budget: Budget | None = None,
    ) -> None:
        self._native = _C.RAMVRAM(
            _C.OffloadOptions(
                torch.device(device), max_vram_percent, pin_memory, budget, spill_dir, ram_budget
            )
        )

    def store(self, tensor: Tensor) -> int:
        """Keep a detached copy, and return its id."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only a tensor can be stored, but got a {type(tensor).__name__}")
        return self._native.store(tensor)

    def get(self, tensor_id: int) -> Tensor:
        """The stored tensor, on the device. Changes to it are kept until it is next offloaded."""
        return self._native.get(self._known(tensor_id))

    def offload(self, tensor_id: int) -> None:
        """Move a tensor off the device."""
        self._native.offload(self._known(tensor_id))

    def restore(self, tensor_id: int) -> Tensor:
        """Bring a tensor back to the device, and return it, as `get` does."""
        return self.get(tensor_id)

    def remove(self, tensor_id: int) -> None:
        """Forget a tensor."""
        self._native.remove(self._known(tensor_id))

    def offload_oldest(self) -> int | None:
        """Offload the least recently used, and return its id. None if the device has none."""
        return self._native.offload_oldest()

    def clear(self) -> None:
        """Forget every tensor."""
        self._native.clear()

    def stats(self) -> dict[str, int]:
        """The tensors and bytes on and off the device, the limit, and the moves so far."""
        return self._native.stats()

    def usage(self) -> float:
        """What is on the device, in percent of the budget, or without one, of its memory."""
        return self._native.usage()

    def report(self) -> str:
        """The stats, as text."""
        return self._native.report()

    def __contains__(self, tensor_id: object) -> bool:
        return isinstance(tensor_id, int) and self._native.contains(tensor_id)

    def _known(self, tensor_id: int) -> int:
        if tensor_id not in self:
            raise KeyError(f"the store has no tensor with the id {tensor_id!r}")
        return tensor_id


class RAMVRAMModel(nn.Module):
    """A model whose weights and gradients stay offloaded, and are copied to the device op by op.

    Saved activations are offloaded too, as the limit needs. Forward and backward raise
    `torch.OutOfMemoryError` if they exceed it. `parameters()` suits any optimizer, and the state
    dict's keys are the model's own. The options are `RAMVRAM`'s.
    """

    def __init__(
        self,
        model: nn.Module,
        device: Device = "cuda",
        max_vram_percent: float = 80,
        pin_memory: bool = True,
        *,
        budget: Budget | None = None,
        spill_dir: StrPath | None = None,
        ram_budget: Budget | None = None,
    ) -> None:
        super().__init__()
        _model.check_initialised(model, "offload")
        options = _C.OffloadOptions(
            torch.device(device), max_vram_percent, pin_memory, budget, spill_dir, ram_budget
        )
        self._native = _C.RAMVRAMModel(model, options)
        self._offloaded = model
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, with the arguments moved to the device."""
        return self._native.run((args, kwargs), lambda call: self._offloaded(*call[0], **call[1]))

    def get_model(self) -> nn.Module:
        """The model itself. Its weights are ordinary CPU tensors to any other code."""
        return self._offloaded

    def report(self) -> str:
        """The size of the weights, the limit and the bytes copied so far, as text."""
        return self._native.report()

    @property
    def device(self) -> torch.device:
        """The device that it computes on."""
        return self._native.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RAMVRAMModel":
        """`to` and the like change only the type: the device was chosen when this was made."""
        converted = fn(torch.empty(0, dtype=next(self.parameters()).dtype, device=self.device))
        if converted.device != self.device:
            raise ValueError(
                f"this RAMVRAMModel runs on {self.device}, and cannot move to {converted.device}; "
                "move its get_model()"
            )
        self._offloaded._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).dtype), recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own state dict."""
        return self._offloaded.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        for key in [key for key in state if key.startswith(prefix)]:
            state[f"{prefix}_offloaded.{key.removeprefix(prefix)}"] = state.pop(key)

    def __getstate__(self) -> Any:
        raise TypeError("a RAMVRAMModel cannot be copied or pickled; use its get_model()")
