"""Runs a function as the ranks of a job on a Ray cluster, and again when workers are lost."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from stoker.trainer.stopping import Terminated, raise_for

__all__ = ["CpuAcceleratorConfig", "GpuAcceleratorConfig", "JobFailed", "RayExecutor"]

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CpuAcceleratorConfig:
    """The size of a job on a Ray cluster, without GPUs, and how long it waits."""

    workers: int = 1
    """The number of ranks."""
    cpus_per_worker: float = 1
    """The CPUs that Ray reserves for each."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """More environment variables for each."""
    start_timeout: float = 600
    """Seconds to wait for the cluster to have room."""
    grace: float = 10
    """Seconds that the others get to end by themselves, once one rank has failed."""
    backoff: float = 1
    """Seconds before the first retry. Each later one waits twice as long, up to `max_backoff`."""
    max_backoff: float = 60
    """The most seconds before a retry."""

    def __post_init__(self) -> None:
        if not isinstance(self.workers, int) or self.workers < 1:
            raise ValueError(f"workers must be a whole number, 1 or more, but got {self.workers!r}")
        for name in ("cpus_per_worker", "start_timeout", "grace", "backoff", "max_backoff"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must be 0 or more, but got {getattr(self, name)!r}")

    def resources(self) -> dict[str, Any]:
        """What each rank needs, as Ray's options."""
        return {"num_cpus": self.cpus_per_worker}


@dataclass(frozen=True)
class GpuAcceleratorConfig(CpuAcceleratorConfig):
    """A job with a GPU for each rank. Its other fields are those of `CpuAcceleratorConfig`."""

    accelerator_type: str | None = None
    """The kind of GPU, as Ray names it. By default, any."""

    def resources(self) -> dict[str, Any]:
        return {**super().resources(), "num_gpus": 1, "accelerator_type": self.accelerator_type}


class JobFailed(RuntimeError):
    """The job did not finish. Its `__cause__` is the last attempt's first error.

    Attributes:
        preemptions (int): The attempts that lost a machine, or got SIGTERM.
        failures (int): The attempts that ended in an exception or a crash.
    """

    def __init__(self, message: str, *, preemptions: int, failures: int) -> None:
        super().__init__(message)
        self.preemptions, self.failures = preemptions, failures


class _Preempted(Exception):
    """A worker was asked to stop, or its machine went away."""


class _Place(NamedTuple):
    node: str
    address: str
    free_port: int
    gpus: list[str]


class _Rank:
    def place(self) -> _Place:
        ray = _ray()
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        node, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return _Place(node, address, port, [str(each) for each in ray.get_gpu_ids()])

    def set_environment(self, environment: Mapping[str, str]) -> None:
        """Before the function arrives, since what it imports may look for GPUs."""
        os.environ.update(environment)

    def run(self, fn: Callable[[], Any]) -> Any:
        # Ray's own handler would exit, as if the worker had crashed.
        signal.signal(signal.SIGTERM, lambda number, _: raise_for(number))
        try:
            return fn()
        except Terminated:
            raise _Preempted("it got SIGTERM") from None


def _ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError("the executor needs Ray: pip install ray") from error
    return ray


def _is_preemption(error: BaseException, node: str) -> bool:
    """A worker that dies on a machine that lives has crashed, and that is a failure."""
    if isinstance(getattr(error, "cause", None), _Preempted) or getattr(error, "preempted", False):
        return True
    return not any(each["NodeID"] == node and each["Alive"] for each in _ray().nodes())


def _variables_of(rank: int, places: list[_Place]) -> dict[str, str]:
    """torchrun's. Ray shows a worker only its own GPU, but NCCL must see the others on the machine
    to use the links between them.
    """
    neighbours = [other for other, each in enumerate(places) if each.node == places[rank].node]
    variables: dict[str, object] = {
        "MASTER_ADDR": places[0].address,
        "MASTER_PORT": places[0].free_port,
        "WORLD_SIZE": len(places),
        "RANK": rank,
        "LOCAL_WORLD_SIZE": len(neighbours),
        "LOCAL_RANK": neighbours.index(rank),
    }
    if gpus := [gpu for other in neighbours for gpu in places[other].gpus]:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {name: str(value) for name, value in variables.items()}


def _attempt(fn: Callable[[], Result], config: CpuAcceleratorConfig) -> list[Result]:
    ray = _ray()
    ranks = [
        ray.remote(_Rank).options(**config.resources()).remote() for _ in range(config.workers)
    ]
    try:
        places = ray.get([rank.place.remote() for rank in ranks], timeout=config.start_timeout)
        for number, rank in enumerate(ranks):
            rank.set_environment.remote({**config.env, **_variables_of(number, places)})
        runs = [rank.run.remote(fn) for rank in ranks]
        return _results(runs, [place.node for place in places], config.grace)
    finally:
        for rank in ranks:
            ray.kill(rank)


def _results(runs: list[Any], nodes: list[str], grace: float) -> list[Any]:
    """One rank's loss fails the others, so the first error need not be the cause."""
    ray = _ray()
    errors: list[tuple[Exception, str]] = []
    waiting, deadline = runs, None
    while waiting:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        ended, waiting = ray.wait(waiting, timeout=left)
        if not ended:
            break
        try:
            ray.get(ended[0])
        except ray.exceptions.RayError as error:
            errors.append((error, nodes[runs.index(ended[0])]))
            deadline = deadline or time.monotonic() + grace
    for cause, node in errors:
        if _is_preemption(cause, node):
            raise _Preempted(str(cause)) from cause
    if errors:
        raise errors[0][0]
    return list(ray.get(runs))


class RayExecutor:
    """Run `fn()` on each rank of a Ray job, with torchrun's environment variables set.

    Ray is started if need be.
    """

    @staticmethod
    def execute(fn: Callable[[], Result], config: CpuAcceleratorConfig) -> list[Result]:
        """Run the job once, and return each rank's result. Raises `JobFailed` if any fails."""
        return RayExecutor.execute_resumable(fn, config, 0, 0)

    @staticmethod
    def execute_resumable(
        fn: Callable[[], Result],
        config: CpuAcceleratorConfig,
        max_retries_preemption: int = 1_000_000,
        max_retries_failure: int = 10,
    ) -> list[Result]:
        """Run the job, start all ranks again whenever one is lost, and return each rank's result.

        A Trainer with a `run_dir` then resumes. A machine that goes away, or SIGTERM, is a
        preemption; an exception or a crash is a failure. Past either limit it raises `JobFailed`.
        """
        ray = _ray()
        counts = {"preemptions": 0, "failures": 0}
        most = {"preemptions": max_retries_preemption, "failures": max_retries_failure}
        if min(most.values()) < 0:
            raise ValueError(f"the numbers of retries must be 0 or more, but got {most}")
        pause = min(config.backoff, config.max_backoff)
        while True:
            start = time.monotonic()
            try:
                return _attempt(fn, config)
            except (_Preempted, ray.exceptions.RayError) as error:
                is_lost = not isinstance(error, ray.exceptions.RayError)
                kind = "preemptions" if is_lost else "failures"
                counts[kind] += 1
                message = f"the job has had {counts[kind]} {kind}, of {most[kind]} allowed: {error}"
                if counts[kind] > most[kind]:
                    raise JobFailed(message, **counts) from error
                if time.monotonic() - start > 10 * config.max_backoff:  # It had been healthy.
                    pause = min(config.backoff, config.max_backoff)
                _log.warning("Starting again in %g s, since %s", pause, message)
            time.sleep(pause)
            pause = min(2 * pause, config.max_backoff)
