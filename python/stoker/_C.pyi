import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, Literal, NoReturn, Protocol, TypeAlias, TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import Self, Unpack

_Path: TypeAlias = str | os.PathLike[str]

class _PartitionSpec(Protocol):
    def as_rule(self, pattern: str | re.Pattern[str]) -> str: ...

class _Options(TypedDict, total=False):
    dtype: str | torch.dtype | Policy | list[str] | list[torch.dtype] | None
    kernels: bool
    compile: bool | Literal["auto"]
    compile_mode: str
    grad_accum_steps: int
    max_grad_norm: float | None
    gradient_checkpointing: bool
    memory_budget: int | str | None
    split_batch: bool
    spill_dir: str | None
    shard_data: bool | str
    distributed_timeout: float
    scheduler_interval: Literal["update", "epoch"] | None
    deterministic: bool
    channels_last: bool
    turbo_dataloader: bool
    num_workers: int | str
    prefetch_factor: int
    tf32: bool | None
    cudnn_benchmark: bool | None
    distributed: bool | Literal["auto"]
    mesh: str | Mesh | None
    partition_rules: Sequence[tuple[str | re.Pattern[str], _PartitionSpec] | str] | None
    fused_optimizer: bool
    verbose: bool

class _Config:
    def replace(self, **options: Any) -> Self:
        """Return a copy with some options changed."""
    def to_dict(self) -> dict[str, Any]:
        """Every option by name."""
    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Read what `to_dict` returns. Options that it lacks keep their defaults."""
    def to_json(self) -> str:
        """Every option, as JSON text."""
    @classmethod
    def from_json(cls, source: str | bytes | os.PathLike[str]) -> Self:
        """Read JSON text, bytes, or the file at a `pathlib.Path`."""

class AcceleratorConfig(_Config):
    """The options of an `Accelerator`, which docs/accelerator.md describes in a table.

    Each is a keyword and an attribute. An unknown option or a wrong type raises `TypeError`, and an
    invalid value `ValueError`.
    """

    def __init__(self, **options: Unpack[_Options]) -> None: ...
    def __getattr__(self, option: str) -> Any: ...
    def __setattr__(self, option: str, value: Any) -> None: ...

class Schedule(_Config):
    """The shape of a learning-rate schedule: a linear warm-up, and then a fall to `min_lr`."""

    name: str
    """`"constant"`, `"linear"`, `"cosine"` or `"onecycle"`."""
    warmup_steps: int
    """The steps over which the learning rate rises from 0."""
    total_steps: int | None
    """All steps, the warm-up included. Only `"constant"` does without."""
    max_lr: float | None
    """The highest group's peak. By default, its learning rate."""
    min_lr: float
    """The learning rate at the end."""
    def __init__(
        self,
        name: str = "constant",
        warmup_steps: int = 0,
        total_steps: int | None = None,
        max_lr: float | None = None,
        min_lr: float = 0.0,
    ) -> None: ...
    def rests_at(self, steps: int) -> bool:
        """Whether this step leaves the learning rates alone, so that edits to them last."""
    def rates(self, steps: int, base_rates: list[float]) -> list[float]:
        """Each group's learning rate after `steps` updates, in the proportions of `base_rates`."""
    @staticmethod
    def names() -> list[str]:
        """The names that a schedule may have."""

class SchedulerConfig(_Config):
    """A learning-rate schedule, as `OptimizerFactory` and config files describe it."""

    scheduler_type: str | None
    """The name of one of Stoker's schedules, or of a registered one. None is `"constant"`."""
    learning_rate: float
    """The peak."""
    learning_rate_end: float | None
    """The learning rate at the end. None is 0."""
    warmup_steps: int | None
    """The steps over which the learning rate rises from 0."""
    steps: int | None
    """All steps, the warm-up included."""
    def __init__(
        self,
        scheduler_type: str | None = None,
        learning_rate: float = 5e-5,
        learning_rate_end: float | None = None,
        warmup_steps: int | None = None,
        steps: int | None = None,
    ) -> None: ...
    def schedule(self) -> Schedule:
        """The same as a `Schedule`. Raises `ValueError` unless it describes one of Stoker's own."""

class OptimizerConfig:
    name: Final[str]
    scheduler: Final[SchedulerConfig | None]
    def __init__(
        self, name: str, options: dict[str, Any], scheduler: SchedulerConfig | None
    ) -> None: ...
    def options(self) -> dict[str, Any]: ...
    def options_with_learning_rate(self) -> dict[str, Any]: ...
    def plain_name(self) -> str: ...
    def to_json(self) -> str: ...
    @staticmethod
    def from_json(source: str | bytes | os.PathLike[str]) -> OptimizerConfig: ...

class Policy:
    """The types of a model's weights, of its arithmetic and of its results.

    The compute type defaults to that of the weights, and the output type to the compute type.
    """

    param_dtype: Final[torch.dtype]
    """The type of the weights."""
    compute_dtype: Final[torch.dtype]
    """The type of the arithmetic."""
    output_dtype: Final[torch.dtype]
    """The type of the results."""
    def __init__(
        self,
        param_dtype: str | torch.dtype = "fp32",
        compute_dtype: str | torch.dtype | None = None,
        output_dtype: str | torch.dtype | None = None,
    ) -> None: ...
    @staticmethod
    def from_string(text: str) -> Policy:
        """Read text such as `"p=f32,c=bf16,o=f32"`, or one type for all three."""

class LossScaleConfig(_Config):
    """How a `DynamicLossScale` starts and changes."""

    initial_scale: float
    """The scale of the first update."""
    growth_interval: int
    """The updates in a row without overflow before it grows."""
    scale_factor: float
    """What it grows and shrinks by."""
    min_scale: float
    """It never shrinks below this."""
    def __init__(
        self,
        initial_scale: float = 32768,
        growth_interval: int = 2000,
        scale_factor: float = 2,
        min_scale: float = 1.0,
    ) -> None: ...

class DynamicLossScale:
    def __init__(self, config: LossScaleConfig) -> None: ...
    def scale(self, tree: Any) -> Any: ...
    def unscale(self, tree: Any) -> Any: ...
    def adjust(self, gradients_are_finite: bool) -> None: ...
    def config(self) -> LossScaleConfig: ...
    def state(self) -> tuple[float, int]: ...
    def load(self, loss_scale: float, clean_updates: int) -> None: ...

class PrecisionHandler:
    def __init__(self, policy: Policy, dynamic: bool, config: LossScaleConfig | None) -> None: ...
    def loss_scale(self) -> DynamicLossScale: ...
    def infer(self, inputs: Any, run: Callable[[Any], Any]) -> Any: ...
    def train(self, inputs: Any, run: Callable[[Any], Tensor]) -> tuple[Tensor, bool]: ...

class Enabled:
    def __init__(self) -> None: ...
    def disable(self) -> None: ...
    def report(self, budget: LoopBudget | None) -> tuple[str, dict[str, Any]]: ...

class LoopBudget:
    def __init__(self, config: AcceleratorConfig) -> None: ...
    def enter(self, device: torch.device, weight_bytes: int) -> None: ...
    def leave(self) -> None: ...
    def train(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        other_bytes: int,
        accumulates: bool,
        is_resumed: bool,
    ) -> None: ...
    def begin_pass(self, batch_bytes: int, state_entries: int) -> None: ...
    def end_forward(self) -> None: ...
    def end_pass(self) -> None: ...
    def abandon_pass(self) -> None: ...

class Scope:
    def close(self) -> None: ...

class AveragedWeights:
    def close(self) -> None: ...

class EMA:
    decay: float
    updates: Final[int]
    warmup: Final[bool]
    def __init__(
        self, model: nn.Module, decay: float, device: torch.device | None, warmup: bool
    ) -> None: ...
    def update(self) -> None: ...
    def swap(self) -> AveragedWeights: ...
    def averages(self) -> list[tuple[str, Tensor]]: ...
    def load(
        self, decay: float, updates: int, averages: list[tuple[str, Tensor]], warmup: bool
    ) -> None: ...

class SWA:
    count: Final[int]
    def __init__(
        self, model: nn.Module, start: int, lr: float, device: torch.device | None
    ) -> None: ...
    def attach_optimizer(self, optimizer: Optimizer) -> None: ...
    def update(self, epoch: int) -> None: ...
    def finalize(self, run: Callable[[Callable[[Any], None]], None] | None) -> None: ...
    def averages(self) -> list[tuple[str, Tensor]]: ...
    def load(self, count: int, averages: list[tuple[str, Tensor]]) -> None: ...

_Forward = Callable[[Any], tuple[Any, list[Tensor | float] | None]]
_Budget = int | float | str | None

class GuessedCounts: ...

def counted(
    forward: Callable[[], Any],
    outline: Callable[[], Any],
    is_from_labels: bool,
    guessed: GuessedCounts | None,
) -> tuple[Any, float | None]: ...

class Accelerator:
    device: Final[torch.device]
    updates: Final[int]
    skipped: Final[int]
    grad_norm: Final[float | None]
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        config: AcceleratorConfig,
        scheduler: object,
        ema: EMA | None,
        device: torch.device | None,
        loss_scale: LossScaleConfig | None,
        loader: Batches | None,
        obstacle_to_compiling: str | None,
    ) -> None: ...
    def compiles(self) -> bool: ...
    def note_compilation(self, state: str) -> None: ...
    def loss_scale(self) -> DynamicLossScale | None: ...
    def cast_output(self, tensor: Tensor) -> Tensor: ...
    def output_dtype(self) -> torch.dtype | None: ...
    def step(self, batch: Any, forward: _Forward) -> Tensor: ...
    def last_leaves(self) -> tuple[list[Tensor | float], float]: ...
    def evaluate(self, batch: Any, forward: Callable[[Any], Any]) -> Any: ...
    def plan_for(self, batch: Any, forward: _Forward) -> TrainingPlan: ...
    def gather_for_metrics(self, tree: Any) -> Any: ...
    def full_state_dict(self) -> dict[str, Any]: ...
    def bytes_sent(self) -> dict[str, int]: ...
    def ranks(self) -> tuple[int, int, int, int]: ...
    def shares_loader(self) -> bool: ...
    def plan(self) -> TrainingPlan | None: ...
    def backward(self, loss: Tensor, count: float | Tensor, retain_graph: bool) -> None: ...
    def update(self) -> None: ...
    def flush(self) -> None: ...
    def end_epoch(self) -> None: ...
    def discard(self) -> None: ...
    def weighs_batches(self) -> bool: ...
    def check_step_by_hand(self) -> None: ...
    def scope(self) -> Scope: ...
    def report(self) -> tuple[str, dict[str, Any]]: ...
    def begin_epoch(self) -> None: ...
    def next_batch(self) -> list[Any]: ...
    def abandon_epoch(self) -> None: ...
    def position(self) -> tuple[int, int]: ...
    def save(self, directory: _Path, background: bool) -> None: ...
    def wait_for_save(self) -> None: ...
    def load(self, directory: _Path) -> None: ...
    def load_parts(self, parts: dict[str, Any], source: _Path) -> None: ...
    def describe_model(self, model: nn.Module) -> None: ...
    def register_state(self, name: str, saved: object, is_required: bool) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: object) -> None: ...

class DataSettings:
    rank: Final[int]
    ranks: Final[int]
    turbo: Final[bool]
    keeps_own_workers: Final[bool]
    chooses_workers: Final[bool]
    is_read_alike: Final[bool]
    is_probe: Final[bool]
    prefetch_factor: Final[int]
    pins: Final[bool]
    def workers(self, asked: int) -> int: ...

class Twister:
    words: Final[list[int]]
    used: Final[int]
    normal: Final[float | None]
    def __init__(self, words: Sequence[int], used: int, normal: float | None) -> None: ...
    @staticmethod
    def of(generator: torch.Generator) -> Twister: ...
    def put_in(self, generator: torch.Generator) -> None: ...

class DrawLog:
    def __init__(self, places: Tensor | None) -> None: ...
    def note(self, read: int, before: Twister, after: Twister) -> None: ...
    def has(self, read: int) -> bool: ...
    def recall(self, read: int, twister: Twister) -> Twister: ...
    def state_dict(self) -> Tensor | None: ...

class Batches:
    def __init__(self, source: object) -> None: ...

class Logger:
    def __init__(self, logger: object) -> None: ...

class TrainerConfig(_Config):
    """The options of a Trainer's loop, as `Trainer.options` holds them.

    Each is a keyword of `Trainer`, and the table in docs/trainer.md describes it.
    """

    def __init__(self, **options: Any) -> None: ...
    def __getattr__(self, option: str) -> Any: ...
    def __setattr__(self, option: str, value: Any) -> None: ...

class Trainer:
    epoch: Final[int]
    stopped_early: Final[bool]
    def __init__(
        self, hooks: object, accelerator: Accelerator, swa: SWA | None, config: TrainerConfig
    ) -> None: ...
    def train(self, epochs: int | None, loader: Batches, val_loader: Batches | None) -> int: ...
    def validate(self, loader: Batches) -> list[tuple[str, float]]: ...
    def inference(self, loader: Batches) -> list[Any]: ...
    def as_output(self, tensor: Tensor) -> Tensor: ...
    def load_best(self) -> None: ...
    def save(self, directory: _Path, background: bool) -> None: ...
    def load(self, directory: _Path) -> None: ...
    def load_parts(self, parts: dict[str, Any], source: _Path) -> None: ...
    def add_logger(self, logger: Logger) -> None: ...
    def log(self, values: list[tuple[str, float]]) -> None: ...
    def stop(self) -> None: ...
    def history(self) -> dict[str, list[float]]: ...
    def best(self) -> tuple[float, int, int] | None: ...
    def config(self) -> TrainerConfig: ...

class StateManager:
    def __init__(self, directory: _Path, format: str) -> None: ...
    def attach(self, trainer: Trainer) -> None: ...
    def save_state(self, trainer: Trainer) -> None: ...
    def load_state(self, trainer: Trainer) -> None: ...
    def save_model(self, trainer: Trainer, name: str) -> Path: ...
    def save_optimizer(self, trainer: Trainer, encode: Callable[[], bytes]) -> Path: ...
    def save_scheduler(self, trainer: Trainer, encode: Callable[[], bytes]) -> Path: ...

class DeviceMemory:
    """The memory of one GPU."""

    device: Final[torch.device]
    """The GPU."""
    total_bytes: Final[int]
    """All that it has."""
    free_bytes: Final[int]
    """What is not in use."""

class MemoryProfile:
    """The machine's memory, and what is left of it. `detect_memory` returns one."""

    ram_bytes: Final[int]
    """All of the RAM."""
    available_ram_bytes: Final[int]
    """The RAM that can still be allocated."""
    container_limit_bytes: Final[int | None]
    """The limit of the process's cgroup, or None."""
    cores: Final[int]
    """The CPU cores that the process may use."""
    device: Final[DeviceMemory | None]
    """The current GPU's memory, or None."""
    def print_info(self) -> None:
        """Print all of this."""

class MemoryTracker:
    present_phase: Final[str]
    is_running: Final[bool]
    def __init__(self, device: torch.device | None) -> None: ...
    def start(self, earlier: list[Tensor]) -> None: ...
    def phase(self, name: str) -> None: ...
    def stop(self) -> tuple[int, int, int, list[tuple[str, int, int]]]: ...

class TrainingPlan:
    """How a run is to fit its memory budget, and what it will then need. It prints as a table."""

    batch_size: Final[int]
    """The samples of one forward pass."""
    grad_accum_steps: Final[int]
    """With `batch_size`, it makes up the batch that was asked for."""
    gradient_checkpointing: Final[bool]
    """Whether any block is recomputed in the backward pass."""
    recomputed_blocks: Final[int]
    """How many blocks are. They are the first of each forward pass."""
    offload_weights: Final[bool]
    """Whether weights and their gradients are offloaded."""
    offload_optimizer: Final[bool]
    """Whether the optimizer's state is offloaded."""
    offload_activations: Final[bool]
    """Whether saved activations are offloaded."""
    use_amp: Final[bool]
    """Whether mixed precision was asked for."""
    budget_bytes: Final[int | None]
    """The budget that it was made for, or None."""
    peak_bytes: Final[int]
    """The predicted peak of a whole update."""
    parts: Final[dict[str, int]]
    """The peak's `weights`, `gradients`, `optimizer`, `batch`, `activations` and `working`."""
    reason: Final[str]
    """Why the plan is as it is."""

def plan(
    model: nn.Module,
    optimizer: Optimizer,
    batch: Any,
    forward: _Forward,
    budget: _Budget,
    config: AcceleratorConfig,
    ema: EMA | None,
) -> TrainingPlan: ...
def find_batch_size(
    model: nn.Module,
    optimizer: Optimizer,
    make_batch: Callable[[int], Any],
    forward: _Forward,
    budget: _Budget,
    config: AcceleratorConfig,
    ema: EMA | None,
    max_batch_size: int | None,
) -> int: ...
def estimate_training_vram(
    model_bytes: int,
    batch_size: int,
    max_len: int,
    d_model: int,
    total_layers: int,
    *,
    vocab_size: int = 0,
    gradient_checkpointing: bool = False,
    use_amp: bool = False,
    grad_accum_steps: int = 1,
    saved_widths: float = 16,
    optimizer_states: float = 2,
) -> int:
    """Estimate the peak bytes of a whole update by formula, for a transformer that is not built.

    `plan` measures one that is built, and is far closer.

    Args:
        model_bytes: The size of the parameters.
        max_len: The tokens in a sample.
        vocab_size: The size of a language model's head. 0 leaves the logits out.
        use_amp: Whether it trains in mixed precision.
        saved_widths: What a layer saves for each token, in multiples of `d_model`.
        optimizer_states: The numbers that the optimizer keeps for each weight.
    """

def suggest_batch_size(
    model_bytes: int,
    max_len: int,
    d_model: int,
    total_layers: int,
    budget: _Budget = None,
    *,
    vocab_size: int = 0,
    gradient_checkpointing: bool = False,
    use_amp: bool = False,
    grad_accum_steps: int = 1,
    saved_widths: float = 16,
    optimizer_states: float = 2,
) -> int:
    """Return the largest batch size that `estimate_training_vram` puts within the budget.

    The budget is by default 90% of the free memory. Raises `ValueError` if no batch fits.
    """

def plan_training(
    profile: MemoryProfile,
    model_bytes: int,
    batch_size: int,
    max_len: int,
    d_model: int,
    total_layers: int,
    budget: _Budget = None,
    *,
    vocab_size: int = 0,
    gradient_checkpointing: bool = False,
    use_amp: bool = False,
    grad_accum_steps: int = 1,
    saved_widths: float = 16,
    optimizer_states: float = 2,
) -> TrainingPlan:
    """Fit a transformer's batch in the budget, going by `estimate_training_vram`.

    It uses gradient accumulation if that is enough, and else recomputation too. The budget is by
    default 90% of what `profile` has free. Raises `ValueError` if nothing fits.
    """

class Mesh:
    """A device mesh: ranks laid out along axes, the last of which varies fastest.

    `create_mesh` makes one.
    """

    shape: Final[dict[str, int]]
    """The size of each axis."""
    size: Final[int]
    """The number of ranks."""
    def index(self, axis: str) -> int:
        """This rank's place along the axis."""

def create_mesh(sizes: Sequence[int], names: Sequence[str]) -> Mesh: ...
def parse_mesh(text: str) -> Mesh: ...
def checked_spec(text: str) -> str: ...
def match_partition_rules(
    rules: list[str], tensors: list[tuple[str, Tensor]]
) -> list[str | None]: ...
def auto_partition_spec(sizes: Sequence[int], mesh: Mesh) -> str: ...
def llama_rules() -> list[str]: ...
def shard(tree: Any, specs: list[str], mesh: Mesh) -> Any: ...
def gather(tree: Any, specs: list[str], mesh: Mesh) -> Any: ...
def shard_sequence(tree: Any, dim: int) -> Any: ...
def new_experts(width: int, hidden: int, experts: int, top_k: int) -> list[Tensor]: ...
def mix_experts(
    input: Tensor, router: Tensor, up: Tensor, down: Tensor, top_k: int
) -> tuple[Tensor, Tensor]: ...
def use_store(store: object, rank: int, size: int) -> None: ...
def forget_store() -> None: ...
def use_backend(device: torch.device, make: Callable[[Any, int, int, Any], Any]) -> None: ...
def buckets_of(reducer: Any) -> list[list[Tensor]]: ...
def will_rebuild_buckets(reducer: Any) -> bool: ...
def set_buckets(reducer: Any, indices: list[list[int]]) -> None: ...

class OffloadOptions:
    def __init__(
        self,
        device: torch.device,
        max_vram_percent: float,
        pin_memory: bool,
        budget: _Budget,
        spill_dir: _Path | None,
        ram_budget: _Budget,
    ) -> None: ...

class RAMVRAM:
    def __init__(self, options: OffloadOptions) -> None: ...
    def store(self, tensor: Tensor) -> int: ...
    def get(self, id: int) -> Tensor: ...
    def offload(self, id: int) -> None: ...
    def offload_oldest(self) -> int | None: ...
    def remove(self, id: int) -> None: ...
    def clear(self) -> None: ...
    def contains(self, id: int) -> bool: ...
    def stats(self) -> dict[str, int]: ...
    def usage(self) -> float: ...
    def report(self) -> str: ...

class RAMVRAMModel:
    device: Final[torch.device]
    def __init__(self, model: nn.Module, options: OffloadOptions) -> None: ...
    def run(self, inputs: Any, forward: Callable[[Any], Any]) -> Any: ...
    def report(self) -> str: ...

class Verification:
    """What `verify` returns. Errors are relative L2 norms, and the worst of all updates."""

    ok: Final[bool]
    """Whether each error is within the tolerance for its precision."""
    precision: Final[str]
    """What Stoker's side ran in."""
    memory: Final[str]
    """What Stoker's side recomputed or offloaded, if anything."""
    max_error: Final[float]
    """The largest of the three errors."""
    loss_error: Final[float]
    """The error of the loss."""
    gradient_error: Final[float]
    """The error of the gradients, over all parameters."""
    update_error: Final[float]
    """The error of the weights or buffers, after an update from equal gradients."""
    speedup: Final[float]
    """How many times as fast Stoker's update was."""
    plain_seconds: Final[float]
    """Plain PyTorch's time for an update."""
    stoker_seconds: Final[float]
    """Stoker's time for an update."""
    plain_peak_bytes: Final[int]
    """Plain PyTorch's peak of CPU tensors, parameters included."""
    stoker_peak_bytes: Final[int]
    """Stoker's peak of CPU tensors, parameters included."""

def verify(
    make_copy: Callable[[], tuple[nn.Module, Optimizer, Callable[[Any], Any]]],
    batches: list[Any],
    config: AcceleratorConfig,
) -> Verification: ...
def is_deferred(tensor: Tensor) -> bool: ...
def may_be_head(rows: int, features: int, classes: int, is_on_cpu: bool) -> bool: ...
def undisguised(tensor: Tensor, /) -> Tensor: ...
def disguised_again(tensor: Tensor, /) -> Tensor: ...
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `cross_entropy(linear(input, weight, bias), target)` without storing all the logits.

    Rows with an ignored target are not computed at all. It works on any device, with or without an
    Accelerator. The keywords are those of torch's `cross_entropy`.

    Args:
        input: Of shape `(..., features)`.
        weight: Of shape `(classes, features)`.
        target: A class for each row of `input`.
    """

def rule_options(rule: str, given: dict[str, Any]) -> dict[str, Any]: ...
def check_group(rule: str, group: dict[str, Any]) -> None: ...
def check_saved_state(
    rule: str, group: dict[str, Any], parameter: Tensor, state: dict[str, Any]
) -> None: ...
def step_alone(optimizer: Optimizer, rule: str) -> None: ...
def step_group(
    rule: str,
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[list[Tensor | None]],
    steps: list[Tensor],
    options: dict[str, Any],
) -> bool: ...
def try_norm(gradients: list[Tensor]) -> Tensor | None: ...
def try_to_clip(gradients: list[Tensor], norm: Tensor, max_norm: float) -> bool: ...
def cast_floats(tree: Any, dtype: torch.dtype) -> Any: ...
def cast_weights(model: nn.Module, dtype: torch.dtype) -> None: ...
def plain_name(name: str) -> str: ...
def refuse_name(kind: str, name: str, known: list[str]) -> NoReturn: ...
def format_bytes(n: float) -> str:
    """Format a byte count, such as `"1.50 GiB"`."""

def empty_cache() -> None:
    """Give memory that no tensor uses back to the system, on the CPU and on any GPU."""

def reset_pool_peak() -> None: ...
def pool_stats() -> tuple[int, int, int]: ...
def rehearse(threads: int, function: Callable[[], object]) -> list[tuple[str, list[float]]]: ...
def cpu_variants() -> list[str]:
    """The instruction sets that this CPU can run the kernels with, fastest first."""

def pin_cpu_variant(name: str | None) -> None:
    """Make every kernel use one instruction set, as `STOKER_CPU` does. None undoes that.

    Raises `ValueError` if the CPU cannot run it.
    """

def write_state_file(path: _Path, state: Any) -> None: ...
def read_state_file(path: _Path) -> Any: ...
def weights_for(model: nn.Module, path: _Path, prefix: str) -> dict[str, Any]: ...
def load_weights_from(
    model: nn.Module, weights: dict[str, Any], source: _Path, strict: bool
) -> tuple[list[str], list[str]]: ...
def save_weights(model: nn.Module, path: _Path) -> None: ...
def export_weights(checkpoint: _Path, path: _Path, ema: bool) -> None: ...
def weights_to_export(checkpoint: _Path, ema: bool) -> dict[str, Any]: ...
def find_checkpoint(path: _Path) -> Path | None: ...
def read_parts(directory: _Path, only: list[str]) -> dict[str, Any]: ...
def inspect(path: _Path, list_tensors: bool) -> str: ...
def wait_for_saves() -> None: ...
def tensor_batches(
    source: object,
    batch_size: int,
    shuffle: bool,
    drop_last: bool,
    generator: torch.Generator | None,
    seeds_once: bool,
) -> Batches: ...
def sampled_checksum(tensor: Tensor, before: int) -> int: ...
def digest_of(tensor: Tensor) -> str: ...
def warn_of_inexact_resume(evidence: str) -> None: ...
def names_a_secret(name: str) -> bool: ...
def without_secrets(text: str) -> str: ...
def is_launched() -> bool: ...
def local_rank() -> int | None: ...
def derive_seed(seed: int, index: int) -> int: ...
def tensorboard_logger(log_dir: _Path | None) -> Logger: ...
def write_report(run_dir: _Path, page: _Path | None = None) -> Path:
    """Write a run's curves as one self-contained HTML page, and return its path.

    `page` is by default `report.html` in `run_dir`. The run may still be going.
    """

def system_info() -> str: ...
def note_signal(number: int) -> None: ...
def shield_worker() -> None: ...
def detect_memory() -> MemoryProfile:
    """Read the RAM, any container's limit, and the current GPU's memory."""

def read_limits(root: _Path) -> tuple[int, int | None, int, int | None]: ...
def get_tflops(device_num: int = 0, highest_clock: bool = False) -> float | None:
    """An NVIDIA GPU's peak FP32 TFLOPS, at its present or highest clock. None without CUDA."""

def get_gpu_stats(device_num: int = 0) -> str:
    """An NVIDIA GPU's name, CUDA version and memory, as text."""

def estimate_model_memory(model: nn.Module) -> int:
    """The bytes of a model's parameters, with tied ones counted once."""

def wants_blocks() -> bool: ...
def call_block(inputs: list[Tensor], run: Callable[[bool], Any]) -> Any: ...
def has_forward_snapshot() -> bool: ...
def is_measuring() -> bool: ...
def add_to_forward_snapshot(objects: list[Any], restore_more: Callable[[], object]) -> None: ...

class Attributes:
    def __init__(self, roots: list[Any]) -> None: ...
    def restore(self) -> None: ...

class LentEntries:
    def __init__(self, loans: list[tuple[dict[str, Any], dict[str, Any]]]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

class Replay:
    saves_before_filling: Final[bool]
    def __init__(self, objects: list[Any]) -> None: ...
    def run_first(self, call: Callable[[], Any]) -> Any: ...
    def run_again(self, call: Callable[[], Any]) -> None: ...

class Quantized:
    codes: Final[Tensor]
    scales: Final[Tensor]
    def __init__(
        self, format: str, codes: Tensor, scales: Tensor, shape: Sequence[int] | None
    ) -> None: ...
    def dequantize(self, dtype: torch.dtype) -> Tensor: ...
    def multiply(self, input: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor: ...

def quantize(tensor: Tensor, format: str) -> Quantized: ...
def straight_through(tensor: Tensor, format: str) -> Tensor: ...
def quantized_format(name: str) -> str: ...
def plan_conversions(
    modules: Sequence[tuple[str, Sequence[Tensor], Tensor | None]], format: str, skip: list[str]
) -> list[tuple[int, list[tuple[str, Tensor]]]]: ...
def weight_in(format: str, codes: Tensor, scales: Tensor, shape: Sequence[int]) -> Quantized: ...

_Leaves: TypeAlias = list[tuple[str, Tensor | float]]

def tree_size(leaves: _Leaves) -> int: ...
def tree_bytes(leaves: _Leaves) -> int: ...
def tree_isfinite(leaves: _Leaves) -> bool: ...
def tree_norm(leaves: _Leaves, order: float) -> Tensor: ...
def tree_dot(first: _Leaves, second: _Leaves) -> Tensor: ...
def tree_equal(first: _Leaves, second: _Leaves, rtol: float, atol: float) -> bool: ...

MAX_CONFIG_BYTES: int

def parse_config(text: str) -> Any: ...
def option_from_text(text: str) -> bool | int | float | str | None: ...
def switch_from_text(text: str) -> bool | None: ...
def option_name(spelling: str) -> str: ...
def nearest_name(word: str, known: list[str]) -> str: ...
def optimizer_option_names() -> list[str]: ...
def check_optimizer_options(config: OptimizerConfig) -> None: ...

class BenchmarkResult:
    """What `benchmark` returns: how long one call takes."""

    mean_ms: Final[float]
    """The mean, in milliseconds."""
    median_ms: Final[float]
    """The median."""
    std_ms: Final[float]
    """The standard deviation."""
    min_ms: Final[float]
    """The fastest call."""
    max_ms: Final[float]
    """The slowest call."""
    throughput: Final[float]
    """Samples a second, at the mean."""
    batch_size: Final[int]
    """The samples in each call."""
    n_runs: Final[int]
    """The calls that were timed."""

def benchmark(
    fn: Callable[[], object], batch_size: int, n_runs: int = 100, n_warmup: int = 10
) -> BenchmarkResult:
    """Time `n_runs` calls of `fn()`, after `n_warmup` that are not timed.

    Each time includes whatever the call has queued on a GPU. `batch_size` gives the throughput.
    """

def compare_speedup(baseline: BenchmarkResult, other: BenchmarkResult) -> float:
    """Print both, and return how many times as fast `other` is for each sample, by the medians."""

class Trace:
    """The steps that `profile_training` records."""

    steps: Final[int]
    """The number of steps that have been recorded."""
    def __init__(self, active_steps: int, output_path: _Path, warmup_steps: int) -> None: ...
    def step(self) -> None:
        """End a step. After the last that is to be recorded, it finishes."""
    def finish(self) -> None:
        """Stop recording and write the file, if that is still to be done."""
    def print_top(self, n: int = 10) -> None:
        """Finish, and print the phases and the `n` costliest ops and kernels."""
    def phases(self) -> dict[str, float]:
        """Finish, and return the milliseconds in each phase over all steps."""
