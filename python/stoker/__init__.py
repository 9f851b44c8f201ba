"""Stoker: a training accelerator for PyTorch."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import Any as _Any

# These two come first. One notes what loading torch may change, and the other checks its version.
from stoker import _run as _run
from stoker._version import __version__ as __version__

# isort: split
from stoker import (
    _patches,
    addons,
    aparser,
    distributed,
    executor,
    implicit,
    loggers,
    profiler,
    quant,
)
from stoker._C import (
    AcceleratorConfig,
    BenchmarkResult,
    LossScaleConfig,
    MemoryProfile,
    Policy,
    Schedule,
    SchedulerConfig,
    TrainerConfig,
    TrainingPlan,
    Verification,
    benchmark,
    compare_speedup,
    cpu_variants,
    detect_memory,
    empty_cache,
    estimate_model_memory,
    estimate_training_vram,
    format_bytes,
    get_gpu_stats,
    get_tflops,
    linear_cross_entropy,
    pin_cpu_variant,
    plan_training,
    suggest_batch_size,
    write_report,
)
from stoker._C import __file__ as _extension
from stoker.accelerator import Accelerator
from stoker.addons import (
    MLflowLoggerAddon,
    MultiGPUAddon,
    NeptuneLoggerAddon,
    PrecisionMixerAddon,
    StateManagerAddon,
    TensorBoardAddon,
    WandBLoggerAddon,
)
from stoker.ema import EMA
from stoker.enabling import Enabled, enable
from stoker.factory import OptimizerConfig, OptimizerFactory
from stoker.integrations import Attachment, attach
from stoker.memory import MemoryTracker, PoolStats, pool_stats, reset_pool_peak
from stoker.offload import RAMVRAM, RAMVRAMModel
from stoker.optimizers import SGD, Adafactor, FusedAdamW, Lion, Muon, RMSProp
from stoker.planning import find_batch_size, plan
from stoker.precision import DynamicLossScale, PrecisionHandler
from stoker.profiler import profile_training
from stoker.recompute import apply_activation_checkpointing
from stoker.report import OpTime, OpUse, Report
from stoker.schedules import LRSchedule, create_cosine_schedule, get_scheduler
from stoker.swa import SWA
from stoker.trainer import AddOnBase, Terminated, Trainer
from stoker.trainer import addons as _trainer_addons  # noqa: F401
from stoker.verification import verify
from stoker.weights import KeyReport, export_weights, load_weights, save_weights

_patches.keep_decompositions()

register_optimizer = OptimizerFactory.register_optimizer
register_scheduler = OptimizerFactory.register_scheduler

cmake_prefix_path: str = str(_Path(_extension).parent)
"""What a CMake project adds to CMAKE_PREFIX_PATH to `find_package(stoker)`."""

__all__ = [
    "EMA",
    "RAMVRAM",
    "SGD",
    "SWA",
    "Accelerator",
    "AcceleratorConfig",
    "Adafactor",
    "AddOnBase",
    "Attachment",
    "BenchmarkResult",
    "DynamicLossScale",
    "Enabled",
    "FusedAdamW",
    "KeyReport",
    "LRSchedule",
    "Lion",
    "LossScaleConfig",
    "MLflowLoggerAddon",
    "MemoryProfile",
    "MemoryTracker",
    "MultiGPUAddon",
    "Muon",
    "NeptuneLoggerAddon",
    "OpTime",
    "OpUse",
    "OptimizerConfig",
    "OptimizerFactory",
    "Policy",
    "PoolStats",
    "PrecisionHandler",
    "PrecisionMixerAddon",
    "RAMVRAMModel",
    "RMSProp",
    "Report",
    "Schedule",
    "SchedulerConfig",
    "StateManagerAddon",
    "TensorBoardAddon",
    "Terminated",
    "Trainer",
    "TrainerConfig",
    "TrainingPlan",
    "Verification",
    "WandBLoggerAddon",
    "addons",
    "aparser",
    "apply_activation_checkpointing",
    "attach",
    "benchmark",
    "cmake_prefix_path",
    "compare_speedup",
    "cpu_variants",
    "create_cosine_schedule",
    "detect_memory",
    "distributed",
    "empty_cache",
    "enable",
    "estimate_model_memory",
    "estimate_training_vram",
    "executor",
    "export_weights",
    "find_batch_size",
    "format_bytes",
    "get_gpu_stats",
    "get_scheduler",
    "get_tflops",
    "implicit",
    "linear_cross_entropy",
    "load_weights",
    "loggers",
    "pin_cpu_variant",
    "plan",
    "plan_training",
    "pool_stats",
    "profile_training",
    "profiler",
    "quant",
    "register_optimizer",
    "register_scheduler",
    "reset_pool_peak",
    "save_weights",
    "suggest_batch_size",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> _Any:
    if name == "tree":  # It needs optree, which nothing else does.
        return _import_module("stoker.tree")
    raise AttributeError(f"module 'stoker' has no attribute '{name}'")
