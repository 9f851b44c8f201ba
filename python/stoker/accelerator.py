"""The Accelerator: a model's training step on Stoker's tuned path."""

import atexit
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker import (
    _C,
    _compile,
    _data,
    _model,
    _optimizer,
    _scheduler,
    _surroundings,
    _tree,
    recompute,
)
from stoker._C import AcceleratorConfig, LossScaleConfig, TrainingPlan
from stoker._counting import Counter
from stoker._formats import transformers_run
from stoker._forward import Forward, RepeatableForward
from stoker._forward import ForwardFn as ForwardFn
from stoker._types import StrPath
from stoker.distributed._job import join_process_group
from stoker.ema import EMA
from stoker.precision import DynamicLossScale, check_loss_scale_config
from stoker.report import Report, report_of

atexit.register(_C.wait_for_saves)


def config_or_default(config: AcceleratorConfig | None) -> AcceleratorConfig:
    if config is None:
        return AcceleratorConfig()
    if not isinstance(config, AcceleratorConfig):
        raise TypeError(f"config must be an AcceleratorConfig, but got a {type(config).__name__}")
    return config


class _Registered:
    """The engine holds objects weakly, and a user's may not allow that."""

    def __init__(self, obj: Any) -> None:
        self.state_dict, self.load_state_dict = obj.state_dict, obj.load_state_dict


class Accelerator:
    """Run the training steps of `model` and `optimizer`, for a loop of your own.

    It does the backward pass, gradient accumulation, mixed precision, clipping and the update.
    Neither the model nor the optimizer is wrapped, so both can still be used directly. An exception
    or Ctrl-C during a step discards the gradients accumulated so far, and leaves the Accelerator
    usable.

    Args:
        loader: Any iterable of batches. `dataloader` reads it, and checkpoints keep its place.
        config: The options, which docs/accelerator.md describes.
        scheduler: A learning-rate scheduler. It is stepped with each update, and stepping it by
            hand as well does nothing.
        ema: An average of the weights, which moves with each update.
        device: Where the model is moved to. By default, the best device present.
        loss_scale: Turns loss scaling on in any precision. fp16 has it by default.

    Attributes:
        rank: This process's number in the job, from 0.
        world_size: The number of processes in the job.
        data_rank: This rank's place among the `data_ranks`.
        data_ranks: The number of ranks that take different samples. Tensor- and
            sequence-parallel ranks work on one batch together, and count once.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: Iterable[Any] | None = None,
        config: AcceleratorConfig | None = None,
        *,
        scheduler: Any = None,
        ema: EMA | None = None,
        device: torch.device | str | int | None = None,
        loss_scale: LossScaleConfig | None = None,
    ) -> None:
        if ema is not None and not isinstance(ema, EMA):
            raise TypeError(f"ema must be a stoker.EMA, but got a {type(ema).__name__}")
        check_loss_scale_config(loss_scale)
        if scheduler is not None:
            _scheduler.check_usable(scheduler, optimizer)
        self._config = config_or_default(config).replace()
        self._model, self._optimizer, self._ema = model, optimizer, ema
        turbo = self._config.turbo_dataloader
        self._source = None if loader is None else _data.source_for(loader, turbo)
        self._scheduler = None if scheduler is None else _scheduler.Driver(scheduler)
        self._blocks = recompute.blocks_for(model, self._config)
        self._marks: dict[int, recompute.Marks] = {}
        if self._config.memory_budget is not None:
            _model.check_initialised(model, "measure")
        _compile.check_mode(self._config.compile_mode)
        self._registered: list[_Registered] = []
        join_process_group()
        self._native = _C.Accelerator(
            model,
            optimizer,
            self._config,
            self._scheduler,
            ema._native if ema else None,
            None if device is None else torch.device(device),
            loss_scale,
            self._source.native if self._source else None,
            _compile.obstacle(model, self._config),
        )
        self._native.describe_model(model)
        compiles = self._native.compiles()
        self._compiler = (
            _compile.Compiler(self._config, optimizer, self.device) if compiles else None
        )
        self._output_dtype = self._native.output_dtype()
        self._forward_class = RepeatableForward if self._native.plan() else Forward
        self.rank, self.world_size, self.data_rank, self.data_ranks = self._native.ranks()
        self._traces_blocks = self._config.gradient_checkpointing if self._compiler else None
        if self._scheduler:
            self._scheduler.take_over()
        _optimizer.guard_steps(optimizer, self._check_step_by_hand)
        self._counter = Counter(model, warns=self._native.weighs_batches())
        self.last_output: Any = None
        """What the latest step's `forward_fn` returned, detached."""

    def __del__(self) -> None:
        # An update that a GPU has skipped is taken back while the scheduler's driver still lives.
        with suppress(Exception):
            _ = self._native.updates

    def _check_step_by_hand(self) -> None:
        self._native.check_step_by_hand()

    def step(self, batch: Any, forward_fn: ForwardFn) -> Tensor:
        """Run forward and backward on a micro-batch, and update after `grad_accum_steps` of them.

        Args:
            batch: Tensors in any nesting of lists, tuples, mappings and dataclasses. They are moved
                to the device.
            forward_fn: `forward_fn(model, batch)` returns a mean loss, `(mean loss, count)`, or a
                dict with `loss` and perhaps `count`. The count is the micro-batch's weight in
                gradient accumulation: by default its samples, or for a model that takes `labels`,
                the labels that are not ignored.

        Returns:
            The loss, which is detached, unscaled and at least fp32.
        """
        if self._compiler:
            forward_fn = functools.partial(self._compiler.call, forward_fn)
        forward = self._forward_class(self._model, forward_fn, self._counter, self._keep_output)
        self.last_output = None
        try:
            with recompute.blocks_marked(self._blocks, self._traces_blocks, self._marks):
                loss = self._native.step(batch, forward)
            forward.finish(self._native)
        except BaseException:
            self._native.discard()
            raise
        return loss

    def _keep_output(self, output: Any) -> None:
        self.last_output = _tree.map_tensors(Tensor.detach, output)
        if self._output_dtype:
            self.last_output = _tree.map_tensors(self._native.cast_output, self.last_output)

    def plan_for(self, batch: Any, forward_fn: ForwardFn) -> TrainingPlan:
        """Measure `batch` and plan for the `memory_budget`, as the first `step` does.

        A loop that calls `backward` itself has a provisional plan until it calls this.
        """
        forward = RepeatableForward(self._model, forward_fn)
        with recompute.blocks_marked(self._blocks):
            return self._native.plan_for(batch, forward)

    def evaluate(self, batch: Any, forward_fn: ForwardFn) -> Any:
        """Return `forward_fn(model, batch)`, run on the device in `scope()` without gradients.

        If that does not fit the `memory_budget`, it is undone and run again with more offloaded.
        """

        def forward(moved: Any) -> Any:
            _surroundings.keep(self._model, forward_fn, moved)
            return forward_fn(self._model, moved)

        return self._native.evaluate(batch, forward)

    def backward(self, loss: Tensor, count: float | Tensor = 1, retain_graph: bool = False) -> None:
        """Run the backward pass of a mean loss that was computed inside `scope()`.

        `count` is the micro-batch's weight in gradient accumulation. Call `update` after it.
        """
        try:
            self._native.backward(loss, count, retain_graph)
        except BaseException:
            self._native.discard()
            raise

    def update(self) -> None:
        """Clip, and step the optimizer, schedule and EMA, after `grad_accum_steps` micro-batches.

        It clears the gradients, and skips the update if one is not finite. With no `backward` since
        the last call, it takes the gradients that another Accelerator's has left.
        """
        self._native.update()

    def flush(self) -> None:
        """Update on the gradients accumulated so far, however few. Every rank must call it."""
        self._native.flush()

    def end_epoch(self) -> None:
        """Flush, and step a scheduler whose interval is the epoch. `dataloader` calls this."""
        self._native.end_epoch()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Give a `with` block on this thread Stoker's kernels, precision and memory plan."""
        with (
            closing(self._native.scope()),
            recompute.blocks_marked(self._blocks, self._traces_blocks, self._marks),
        ):
            yield

    def gather_for_metrics(self, tree: Any) -> Any:
        """All-gather each tensor along its first dimension, in the loader's order.

        A single number is one row. A rank that has run out of batches adds none.
        """
        return self._native.gather_for_metrics(tree)

    def full_state_dict(self) -> dict[str, Any]:
        """A CPU copy of the model's state dict, with any shards joined. Every rank must call it."""
        return self._native.full_state_dict()

    def bytes_sent(self) -> dict[str, int]:
        """The bytes that this rank has sent so far, for each process group."""
        return self._native.bytes_sent()

    def report(self) -> Report:
        """What is on, what fell back to torch and why, and where the time went."""
        if self._compiler:
            self._native.note_compilation(self._compiler.state())
        return report_of(*self._native.report())

    def save(self, directory: StrPath, *, background: bool = False) -> None:
        """Write the whole training state, accumulated gradients too, as a checkpoint.

        It is atomic: a kill or a full disk leaves the directory's earlier checkpoint. With
        `background`, it returns as soon as it has a copy. A failure is then printed, and
        `wait_for_save` raises it.
        """
        self._native.save(directory, background)

    def wait_for_save(self) -> None:
        """Wait for any save in the background, and raise its failure."""
        self._native.wait_for_save()

    def load(self, directory: StrPath) -> None:
        """Restore a checkpoint, or the newest in a run's directory. If it raises, nothing changes.

        It may also be a `checkpoint-N` of Transformers' Trainer, or the `output_dir` of such.
        """
        if folder := transformers_run.find(directory):
            self._native.load_parts(self._parts_in(folder, self._source), folder)
        else:
            self._native.load(directory)

    def _parts_in(self, folder: Path, source: _data.Source | None) -> dict[str, Any]:
        is_shared = self._native.shares_loader() and not (source and source.is_one_ranks())
        batching = transformers_run.Batching(
            source.size() if source else None,
            self.data_ranks if is_shared else 1,
            self._config.grad_accum_steps,
        )
        scheduler = self._scheduler._scheduler if self._scheduler else None
        return transformers_run.parts_in(
            folder, self._model, self.state_dict(), scheduler, batching
        )

    def register_state(self, name: str, obj: Any, *, required: bool = True) -> None:
        """Add anything with `state_dict` and `load_state_dict` to what is saved and loaded.

        Loading a checkpoint that lacks it raises if it is `required`, and else warns.
        """
        if not _data.is_stateful(obj):
            raise TypeError(
                f"{name!r}, a {type(obj).__name__}, needs state_dict() and load_state_dict()"
            )
        saved = _Registered(obj)
        self._native.register_state(name, saved, required)
        self._registered.append(saved)

    def state_dict(self) -> dict[str, Any]:
        """What `save` writes, with live tensors and not copies."""
        return self._native.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._native.load_state_dict(state)

    @property
    def dataloader(self) -> "Loader":
        """The loader, made resumable. Its last batch always ends in an update."""
        if self._source is None:
            raise ValueError("this Accelerator has no loader; pass one as its third argument")
        return Loader(self, self._source)

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, as a single process is."""
        return self.rank == 0

    @property
    def model(self) -> nn.Module:
        """The model that it was given."""
        return self._model

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that it was given."""
        return self._optimizer

    @property
    def config(self) -> AcceleratorConfig:
        """A copy of the options in force."""
        return self._config.replace()

    @property
    def device(self) -> torch.device:
        """The device that it trains on."""
        return self._native.device

    @property
    def plan(self) -> TrainingPlan | None:
        """The memory plan in force. None without a `memory_budget`."""
        return self._native.plan()

    @property
    def loss_scale(self) -> DynamicLossScale | None:
        """The loss scale, in fp16 or when a `loss_scale` was handed in. Else None."""
        native = self._native.loss_scale()
        return DynamicLossScale._of(native) if native else None

    @property
    def updates(self) -> int:
        """The number of updates that were applied. On a GPU, reading it waits for the latest."""
        return self._native.updates

    @property
    def skipped(self) -> int:
        """The number of updates that were skipped because a gradient was not finite."""
        return self._native.skipped

    @property
    def grad_norm(self) -> float | None:
        """The L2 norm of the latest update's gradient, before clipping. None before the first."""
        return self._native.grad_norm


class Loader:
    """What `Accelerator.dataloader` returns.

    Each `for` over it is one epoch. The first after `load` goes on from the saved position.
    """

    def __init__(self, accelerator: Accelerator, source: _data.Source) -> None:
        self._accelerator, self._source = accelerator, source

    def __iter__(self) -> Iterator[Any]:
        native = self._accelerator._native
        native.begin_epoch()
        try:
            while batches := native.next_batch():
                yield batches.pop()
        finally:
            native.abandon_epoch()

    def __len__(self) -> int:
        """This rank's batches. Before the first epoch, the ranks are taken to have one loader."""
        if (size := self._source.size()) is None:
            raise TypeError("the loader has no length")
        accelerator = self._accelerator
        if self._source.is_one_ranks() or not accelerator._native.shares_loader():
            return size
        return len(range(accelerator.data_rank, size, accelerator.data_ranks))

    @property
    def epoch(self) -> int:
        """The number of complete epochs."""
        return self._accelerator._native.position()[0]

    @property
    def batch(self) -> int:
        """The number of batches that the present epoch has given."""
        return self._accelerator._native.position()[1]
