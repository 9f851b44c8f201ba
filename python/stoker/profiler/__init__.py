"""Shows where a training step's time goes."""

from stoker._C import BenchmarkResult, Trace, benchmark, compare_speedup
from stoker.profiler.trace import profile_training

__all__ = ["BenchmarkResult", "Trace", "benchmark", "compare_speedup", "profile_training"]
