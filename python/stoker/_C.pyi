from collections.abc import Callable
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Unpack

class _Options(TypedDict, total=False):
    dtype: str | torch.dtype | list[str]
    kernels: bool
    compile: bool | Literal["auto"]
    compile_mode: str
    grad_accum_steps: int
    max_grad_norm: float
    gradient_checkpointing: bool
    memory_budget: int | str | None
    split_batch: bool
    scheduler_interval: Literal["update", "epoch"]
    deterministic: bool
    channels_last: bool
    turbo_dataloader: bool
    num_workers: int
    prefetch_factor: int
    tf32: bool
    cudnn_benchmark: bool
    distributed: bool | Literal["auto"]
    mesh: str | None
    partition_rules: None
    fused_optimizer: bool
    verbose: bool

class AcceleratorConfig:
    def __init__(self, **options: Unpack[_Options]) -> None: ...
    def replace(self, **options: Unpack[_Options]) -> AcceleratorConfig: ...
    def to_dict(self) -> _Options: ...
    def __getattr__(self, option: str) -> Any: ...
    def __setattr__(self, option: str, value: Any) -> None: ...

class Held:
    def close(self) -> None: ...

class EMA:
    decay: float
    updates: int
    def __init__(self, model: nn.Module, decay: float) -> None: ...
    def update(self) -> None: ...
    def swap(self) -> Held: ...
    def averages(self) -> list[tuple[str, Tensor]]: ...
    def load(self, decay: float, updates: int, averages: list[tuple[str, Tensor]]) -> None: ...

class Accelerator:
    device: torch.device
    updates: int
    skipped: int
    grad_norm: float | None
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        config: AcceleratorConfig,
        step_scheduler: Callable[[], None] | None,
        ema: EMA | None,
        device: torch.device | None,
    ) -> None: ...
    def step(self, leaves: list[Tensor], forward: Callable[[list[Tensor]], Any]) -> Tensor: ...
    def backward(self, loss: Tensor, count: float | Tensor, retain_graph: bool) -> None: ...
    def update(self) -> None: ...
    def flush(self) -> None: ...
    def end_epoch(self) -> None: ...
    def discard(self) -> None: ...
    def scope(self) -> Held: ...
    def report(
        self, notes: list[tuple[str, str]]
    ) -> tuple[str, list[tuple[str, str]], list[tuple[str, int, int, str]]]: ...

class Verification:
    ok: bool
    max_error: float
    loss_error: float
    gradient_error: float
    update_error: float
    speedup: float
    plain_seconds: float
    stoker_seconds: float
    plain_peak_bytes: int
    stoker_peak_bytes: int

def verify(
    make_copy: Callable[[], tuple[nn.Module, Optimizer, Callable[[int, list[Tensor]], Any]]],
    batches: list[list[Tensor]],
    config: AcceleratorConfig,
) -> Verification: ...
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Tensor: ...
def format_bytes(n: float) -> str: ...
def release_free_pages() -> None: ...
def reset_pool_peak() -> None: ...
def pool_stats() -> tuple[int, int, int]: ...
def cpu_variants() -> list[str]: ...
def pin_cpu_variant(name: str | None) -> None: ...
