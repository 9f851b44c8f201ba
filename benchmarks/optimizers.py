"""Time an update of 23M parameters (clipping, the optimizer, EMA) beside torch's fastest form.

torch's side is the fastest of its fused, foreach and plain forms. The limit is the bytes that the
two passes must move, at the bandwidth that a sum of two large arrays gets in a turn of its own.
"""

import argparse
import inspect
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from turns import Timed, ratio, seconds, take_turns

import stoker

# BERT at the size of MiniLM-L6.
SHAPES = [(30522, 384)] + 6 * [*4 * [(384, 384)], (1536, 384), (384, 1536), (1536,), *9 * [(384,)]]
STREAMED_BYTES = 12 * 2**26
Make = Callable[..., optim.Optimizer]


class ForeachLion(optim.Optimizer):
    """torch has no Lion, so this is how one is usually written."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.weights = list(params)
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        super().__init__(self.weights, {})

    def step(self, closure: Any = None) -> Any:
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        changes = torch._foreach_lerp(self.means, gradients, 0.1)
        torch._foreach_sign_(changes)
        torch._foreach_add_(self.weights, changes, alpha=-1e-4)
        torch._foreach_lerp_(self.means, gradients, 0.01)


@dataclass
class Case:
    ours: Make
    torchs: Make
    state_bytes: int | None = None
    """For each parameter, if the rule is element-wise."""
    dtype: torch.dtype = torch.float32
    matrices_only: bool = False

    def weights(self) -> nn.ParameterList:
        shapes = [s for s in SHAPES[1:] if len(s) == 2] if self.matrices_only else SHAPES
        return nn.ParameterList(torch.randn(shape, dtype=self.dtype) for shape in shapes)

    def moved_bytes(self) -> int | None:
        """The gradient is read twice. The weight, state and fp32 average are read and written."""
        if self.state_bytes is None:
            return None
        each = 4 * self.dtype.itemsize + 2 * self.state_bytes + 8
        return each * sum(torch.Size(shape).numel() for shape in SHAPES)


CASES = {
    "adamw": Case(stoker.FusedAdamW, optim.AdamW, 8),
    "adamw-8-bit": Case(partial(stoker.FusedAdamW, state_bits=8), optim.AdamW, 2),
    "adamw-bf16": Case(stoker.FusedAdamW, optim.AdamW, 8, torch.bfloat16),
    "lion": Case(stoker.Lion, ForeachLion, 4),
    "sgd": Case(partial(stoker.SGD, momentum=0.9), partial(optim.SGD, momentum=0.9), 4),
    "rmsprop": Case(stoker.RMSProp, optim.RMSprop, 4),
    "adafactor": Case(stoker.Adafactor, optim.Adafactor),
    "muon": Case(stoker.Muon, optim.Muon, matrices_only=True),
}


def fill_gradients(weights: nn.ParameterList, gradients: nn.ParameterList) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.detach().clone()


def stoker_update(case: Case, gradients: nn.ParameterList) -> Timed:
    model = case.weights()
    accelerator = stoker.Accelerator(
        model,
        case.ours(model.parameters()),
        config=stoker.AcceleratorConfig(dtype="fp32", max_grad_norm=1, verbose=False),
        ema=stoker.EMA(model),
        device="cpu",
    )

    def timed() -> float:
        accelerator.backward(model[-1].sum())
        fill_gradients(model, gradients)
        return seconds(accelerator.update)

    return timed


def torch_update(case: Case, gradients: nn.ParameterList, **form: bool) -> Timed:
    model = case.weights()
    weights: list[Tensor] = list(model)
    optimizer = case.torchs(weights, **form)
    averages = [weight.detach().to(torch.float32, copy=True) for weight in weights]

    @torch.no_grad()
    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, [weight.float() for weight in weights], 1e-4)

    def timed() -> float:
        fill_gradients(model, gradients)
        return seconds(update)

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=5.0, help="for each case")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    total, term = torch.ones(STREAMED_BYTES // 12), torch.ones(STREAMED_BYTES // 12)
    print(f"{'':14}{'Stoker ms':>10}{'torch ms':>10}{'speed-up':>10}{'of limit':>9}{'GB/s':>6}")
    for name in arguments.cases:
        case = CASES[name]
        gradients = case.weights()
        known = inspect.signature(case.torchs).parameters
        forms = [{}, *({form: True} for form in ("fused", "foreach") if form in known)]
        contenders: list[Timed] = [
            partial(seconds, lambda: total.add_(term)),
            stoker_update(case, gradients),
        ]
        contenders += [torch_update(case, gradients, **form) for form in forms]
        streams, ours, *others = take_turns(contenders, arguments.seconds)
        torchs, moved = min(others, key=statistics.median), case.moved_bytes()
        share = f"{ratio(streams, ours) * moved / STREAMED_BYTES:.0%}" if moved else ""
        print(
            f"{name:14}{statistics.median(ours) * 1e3:10.1f}{statistics.median(torchs) * 1e3:10.1f}"
            f"{ratio(torchs, ours):9.2f}x{share:>9}"
            f"{STREAMED_BYTES / statistics.median(streams) / 1e9:6.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
