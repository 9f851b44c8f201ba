"""Runs forward functions under torch.compile. The model itself is not wrapped or changed."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._C import AcceleratorConfig
from stoker._compile import cuda_graphs, heads
from stoker._forward import ForwardFn
from stoker.offload import RAMVRAMModel

_CUDA_GRAPHS = "triton.cudagraphs"
_serials = itertools.count()


def check_mode(mode: str) -> None:
    if mode != AcceleratorConfig().compile_mode:  # The usual one needs no import.
        from torch._inductor import list_mode_options

        if mode not in (modes := list(list_mode_options())):
            raise ValueError(f"compile_mode must be one of {modes}, but got {mode!r}")


def is_compiled(model: nn.Module) -> bool:
    """Whether it is, or any part of it."""
    return any("_orig_mod" in each._modules or each._compiled_call_impl for each in model.modules())


def obstacle(model: nn.Module, config: AcceleratorConfig) -> str | None:
    """What only Python can see against compiling this model."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(isinstance(module, RAMVRAMModel) for module in modules):
        return "a RAMVRAMModel must see each op"
    is_done = modules and config.compile == "auto" and is_compiled(model)
    return "the model is compiled already" if is_done else None


def _forward(forward_fn: ForwardFn, model: nn.Module, batch: Any) -> Any:
    return forward_fn(model, batch)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]


def _frames_skipped() -> int:
    """By Dynamo, in this process: for a fault in tracing, or at the recompile limit."""
    frames = torch._dynamo.utils.counters["frames"]
    return int(frames["total"] - frames["ok"])


@contextmanager
def _without_atomic_adds(inputs: list[Any]) -> Iterator[None]:
    """CPU runs must repeat. In this mode, Inductor leaves its racing scatter-adds to torch."""
    on_cpu = all(each.is_cpu for each in inputs if isinstance(each, Tensor))
    if not on_cpu or torch.are_deterministic_algorithms_enabled():
        yield
        return
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


def _options_for_dynamic_shapes(inputs: list[Any]) -> dict[str, Any]:
    """Tuning Inductor's C++ bmm writes the example's sizes into the graph, with no guard. And a
    CUDA graph would be recorded for each size, of which padded batches have hundreds.
    """
    from torch._inductor import config

    if not any(isinstance(each, torch.SymInt) for each in inputs):
        return {}
    backends = [name.strip() for name in config.max_autotune_gemm_backends.upper().split(",")]
    others = [name for name in backends if name != "CPP"]
    return {"max_autotune_gemm_backends": ",".join(others) or "ATEN", _CUDA_GRAPHS: False}


class Compiler:
    """Compiles with Inductor. If that fails, it warns, and from then on runs code as it is."""

    def __init__(
        self, config: AcceleratorConfig, optimizer: Optimizer, device: torch.device
    ) -> None:
        from torch._inductor import list_mode_options

        self._mode = config.compile_mode
        self._options = dict(list_mode_options(self._mode or "default"))
        if config.deterministic:
            self._mode += " without autotuning"
            self._options |= {
                "max_autotune": False,
                "coordinate_descent_tuning": False,
                "deterministic": True,
            }
        if device.type == "cpu":
            self._options.pop(_CUDA_GRAPHS, None)
        self._trained = {
            id(each): each for group in optimizer.param_groups for each in group["params"]
        }
        self._defers_heads = config.kernels
        self._notes: dict[str, None] = {}
        self._calls, self._graphs, self._skipped_frames = 0, 0, 0
        self._failure: str | None = None
        # torch allows each code object only a few recompiles, and remembers by a function's name
        # which shapes have changed. Neither must carry over from one run to another.
        code = _forward.__code__.replace(co_name=f"forward_{next(_serials)}")
        own = FunctionType(code, _forward.__globals__)
        self._compiled = torch.compile(own, backend=self._inductor)

    def call(self, forward_fn: ForwardFn, model: nn.Module, batch: Any) -> Any:
        if self._failure:
            return forward_fn(model, batch)
        if self._options.get(_CUDA_GRAPHS):
            torch.compiler.cudagraph_mark_step_begin()
        self._calls += 1
        skipped_frames = _frames_skipped()
        with torch._dynamo.config.patch(suppress_errors=True):
            output = self._compiled(forward_fn, model, batch)
        self._skipped_frames += _frames_skipped() - skipped_frames
        if self._failure:
            warnings.warn(f"torch.compile {self.state()}", stacklevel=1)
        return output

    def state(self) -> str:
        if self._calls == 0:
            return f"{self._mode}, for step() alone, which has not been called"
        if self._failure:
            return f"failed, so the step runs eagerly ({self._failure})"
        state = f"{'; '.join([self._mode, *self._notes])}; graphs compiled: {self._graphs}"
        if self._graphs and self._skipped_frames:
            return f"{state}; functions that run eagerly: {self._skipped_frames}"
        return state if self._graphs else f"{state}, so the step runs eagerly"

    def _inductor(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from torch._dynamo import exc
        from torch._functorch import config
        from torch._inductor.compile_fx import compile_fx

        if self._failure:
            return graph.forward
        # Backward is compiled now, since a failure in the midst of it could not fall back. Stoker
        # runs it with autocast off.
        settings = config.patch(force_non_lazy_backward_lowering=True, backward_pass_autocast="off")
        options = self._options | _options_for_dynamic_shapes(inputs)
        has_cuda_graphs = options.get(_CUDA_GRAPHS)
        try:
            with_head = heads.cut_off_head(graph) if self._defers_heads else None
            if has_cuda_graphs:
                cuda_graphs.prepare(inputs)
            with settings, _without_atomic_adds(inputs):
                compiled: Any = compile_fx(graph, inputs, config_patches=options)
        except (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback):
            raise  # These ask Dynamo to trace in another way.
        except Exception as error:
            self._failure = _first_line(getattr(error, "inner_exception", error))
            raise  # With errors suppressed, Dynamo then runs the Python code itself.
        self._graphs += 1
        if has_cuda_graphs:
            compiled = cuda_graphs.with_own_results(compiled, self._trained)
        elif self._options.get(_CUDA_GRAPHS):
            self._notes["no CUDA graphs where shapes change"] = None
        if with_head:
            self._notes["Stoker runs the head and its loss"] = None
            compiled = with_head(compiled)
        return cast(Callable[..., Any], compiled)
