"""Transformers' Trainer and its subclasses: its documented methods, wrapped on the instance."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stoker.integrations._attachment import obstacle_in
from stoker.integrations._transformers_resume import make_resumable

Method = Callable[..., Any]


def obstacle_to_budget(trainer: Any) -> str | None:
    args = trainer.args
    obstacles = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP": trainer.is_fsdp_enabled or args.fsdp,
        "torch_compile": args.torch_compile,
        f"optim={args.optim.value!r}, which steps during backward": "lomo" in args.optim.value
        or args.optim.value.endswith("layerwise"),
        "DataParallel, which it takes for several GPUs in one process": args.n_gpu > 1,
    }
    return next((name for name, holds in obstacles.items() if holds), obstacle_in(trainer.model))


def _whole_call(trainer: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    with trainer.stoker.call(trainer.model, trainer.args.device):
        return method(*args, **kwargs)


def _training_step(
    trainer: Any, method: Method, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # Accelerate wraps it at each call of `train`.
        optimizer = optimizer.optimizer
    # A loop of the user's own may call this too.
    with trainer.stoker.call(model, trainer.args.device):
        trainer.stoker.begin_pass(
            model,
            optimizer,
            inputs,
            accumulates=trainer.args.gradient_accumulation_steps > 1,
            is_resumed=trainer.state.global_step > 0,
        )
        try:
            loss = method(model, inputs, *args, **kwargs)
            trainer.stoker.end_pass()
            return loss
        finally:
            trainer.stoker.abandon_pass()


@contextmanager
def _around_loss(trainer: Any, method: Method, /) -> Iterator[Any]:
    with method() as context:
        yield context
    trainer.stoker.end_forward()


def _wrap(trainer: Any, name: str, wrapper: Method) -> None:
    method = getattr(trainer, name)
    setattr(trainer, name, functools.wraps(method)(functools.partial(wrapper, trainer, method)))


def hook_into(trainer: Any) -> None:
    make_resumable(trainer)
    for name in ("train", "evaluate", "predict"):
        _wrap(trainer, name, _whole_call)
    _wrap(trainer, "training_step", _training_step)
    _wrap(trainer, "compute_loss_context_manager", _around_loss)
