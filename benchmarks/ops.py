"""Time each of Stoker's kernels beside torch's fastest form of the same op.

The two take turns, and the speed-up is the median ratio of neighbouring turns. Both draw on
Stoker's pool, so neither pays for page faults. Ops are timed forward and backward together, but for
the matmuls of real layers, which are timed one by one. The limit is the arithmetic at the measured
peak or, if that is slower, the operands and the result at the measured bandwidth of memory, which
operands that stay in the cache can exceed.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from machine import DEFAULT_PROGRAM, Limits, measure_limits
from torch import Tensor, nn
from turns import Timed, ratio, seconds, take_turns

import stoker

Scope = Callable[[], AbstractContextManager[None]]


@dataclass
class Case:
    name: str
    ours: Timed
    torchs: Timed
    flops: float = 0
    moved_bytes: float = 0


def op_case(
    scope: Scope,
    name: str,
    op: Callable[..., Tensor],
    *inputs: Tensor,
    flops: float = 0,
    replacement: Callable[..., Tensor] | None = None,
) -> Case:
    leaves = [tensor.requires_grad_() for tensor in inputs]
    upstream = torch.randn_like(op(*leaves))

    def timed(function: Callable[..., Tensor]) -> float:
        return seconds(lambda: torch.autograd.grad(function(*leaves), leaves, upstream))

    def ours() -> float:
        with scope():
            return timed(replacement or op)

    return Case(name, ours, partial(timed, op), flops)


def images(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def product_cases(scope: Scope) -> Iterator[Case]:
    for rows, inputs, outputs in [
        (32, 512, 1024),
        (392, 384, 1536),
        (1024, 256, 1024),
        (2048, 2048, 2048),
    ]:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
        flops = 6 * rows * inputs * outputs
        yield op_case(
            scope, f"linear {rows} x {inputs} to {outputs}", F.linear, x, weight, flops=flops
        )
    a, b = torch.randn(32, 128, 64), torch.randn(32, 64, 128)
    yield op_case(scope, "bmm 32 of 128 x 64 x 128", torch.bmm, a, b, flops=6 * 32 * 128 * 64 * 128)


def matmul_case(scope: Scope, name: str, a: Tensor, b: Tensor) -> Case:
    timed = partial(seconds, partial(torch.mm, a, b))

    def ours() -> float:
        with scope():
            return timed()

    results = len(a) * b.shape[1]
    return Case(name, ours, timed, 2 * results * len(b), a.nbytes + b.nbytes + 4 * results)


def layer_cases(scope: Scope) -> Iterator[Case]:
    for layer, rows, inputs, outputs in [
        ("attention", 524, 960, 960),
        ("mlp up", 1024, 768, 3072),
        ("mlp down", 1024, 3072, 768),
        ("7B mlp up", 256, 4096, 11_008),
        ("lora down", 524, 2560, 8),
        ("lora up", 524, 8, 2560),
        ("head", 256, 768, 50_257),
        ("head", 64, 640, 262_144),
    ]:
        x, weight = torch.rand(rows, inputs), torch.rand(outputs, inputs)
        upstream = torch.rand(rows, outputs)
        name = f"{layer} {rows} x {inputs} to {outputs}"
        yield matmul_case(scope, f"{name}: forward", x, weight.T)
        yield matmul_case(scope, f"{name}: input grad", upstream, weight)
        yield matmul_case(scope, f"{name}: weight grad", upstream.T, x)


def attention_cases(scope: Scope) -> Iterator[Case]:
    variants: dict[str, dict[str, Any]] = {
        "": {},
        " causal": {"is_causal": True},
        " dropout": {"dropout_p": 0.1},
    }
    for shape in [(8, 4, 128, 64), (1, 8, 1024, 64)]:
        for label, options in variants.items():
            op = partial(F.scaled_dot_product_attention, **options)
            name = f"attention {shape[2]} keys{label}"
            yield op_case(scope, name, op, *(torch.randn(shape) for _ in range(3)))


def convolution_cases(scope: Scope) -> Iterator[Case]:
    # Images, their size, input and output channels, kernel size, stride, groups.
    for count, size, inputs, outputs, kernel, stride, groups in [
        (32, 32, 32, 32, 3, 1, 1),
        (32, 8, 128, 128, 3, 1, 1),
        (8, 7, 512, 512, 3, 1, 1),
        (8, 4, 512, 512, 3, 1, 1),
        (32, 32, 32, 64, 3, 2, 1),
        (32, 16, 64, 128, 3, 2, 1),
        (32, 32, 32, 64, 1, 2, 1),
        (8, 14, 256, 512, 3, 2, 1),
        (16, 32, 32, 32, 5, 1, 1),
        (32, 32, 3, 32, 3, 1, 1),
        (8, 128, 3, 64, 7, 2, 1),
        (8, 28, 128, 512, 1, 1, 1),
        (8, 56, 16, 96, 1, 1, 1),
        (8, 28, 144, 144, 3, 1, 144),
        (8, 56, 96, 96, 3, 2, 96),
        (8, 28, 96, 96, 7, 1, 96),
    ]:
        op = partial(F.conv2d, stride=stride, padding=kernel // 2, groups=groups)
        kind = "depthwise" if groups > 1 else f"{inputs} to {outputs}"
        name = f"conv {kernel}x{kernel}/{stride} {kind}, {count} of {size}x{size}"
        weight = images(outputs, inputs // groups, kernel, kernel)
        yield op_case(scope, name, op, images(count, inputs, size, size), weight)


def elementwise_cases(scope: Scope) -> Iterator[Case]:
    unary: dict[str, Callable[[Tensor], Tensor]] = {
        "dropout": partial(F.dropout, p=0.1),
        "gelu": F.gelu,
        "gelu tanh": partial(F.gelu, approximate="tanh"),
        "silu": F.silu,
        "softmax": partial(F.softmax, dim=-1),
        "layer norm": partial(
            F.layer_norm, normalized_shape=[768], weight=torch.ones(768, requires_grad=True)
        ),
        "rms norm": partial(F.rms_norm, normalized_shape=[768]),
    }
    for name, op in unary.items():
        yield op_case(scope, f"{name} 1024 x 768", op, torch.randn(1024, 768))
    unary |= {"tanh": torch.tanh, "add to fp32": partial(torch.add, torch.randn(1024, 768))}
    for name, op in unary.items():
        yield op_case(scope, f"{name} 1024 x 768 in bf16", op, torch.randn(1024, 768).bfloat16())
    for name, norm in {"batch norm": nn.BatchNorm2d(64), "group norm": nn.GroupNorm(8, 64)}.items():
        yield op_case(scope, f"{name} 32 x 64 x 16 x 16", norm, images(32, 64, 16, 16))


def sequence_cases(scope: Scope) -> Iterator[Case]:
    def outputs(layer: nn.Module, x: Tensor, *_weights: Tensor) -> Tensor:
        return cast(Tensor, layer(x)[0])

    for kind, width in [(nn.LSTM, 128), (nn.LSTM, 512), (nn.GRU, 256)]:
        layer = kind(width, width)
        name = f"{kind.__name__} {width} wide, 32 of 40 steps"
        flops = 6 * 40 * 32 * 2 * layer.get_parameter("weight_hh_l0").numel()
        x = torch.randn(40, 32, width)
        yield op_case(scope, name, partial(outputs, layer), x, *layer.parameters(), flops=flops)
    bags = partial(F.embedding_bag, torch.randint(20000, (2048, 20)))
    yield op_case(scope, "embedding bag 2048 of 20 x 64", bags, torch.randn(20000, 64))


def loss_cases(scope: Scope) -> Iterator[Case]:
    targets = torch.randint(16384, (1024,))
    loss = partial(F.cross_entropy, target=targets)
    yield op_case(scope, "cross-entropy 1024 x 16384", loss, torch.randn(1024, 16384))
    yield op_case(
        scope,
        "linear cross-entropy 1024 x 256 to 16384",
        lambda x, weight: loss(F.linear(x, weight)),
        torch.randn(1024, 256),
        torch.randn(16384, 256) / 16,
        flops=6 * 1024 * 256 * 16384,
        replacement=partial(stoker.linear_cross_entropy, target=targets),
    )


def run(case: Case, limits: Limits, duration: float) -> None:
    our_times, torch_times = take_turns([case.ours, case.torchs], duration)
    ours, torchs = statistics.median(our_times), statistics.median(torch_times)
    speedup = ratio(torch_times, our_times)
    floor, limit = max(
        (case.flops / limits.flops, "peak"),
        (case.moved_bytes / limits.bytes_per_second, "bandwidth"),
    )
    share = f"{floor / ours:6.0%} of the {limit}" if floor else ""
    print(f"{case.name:46}{ours * 1e3:10.2f}{torchs * 1e3:10.2f}{speedup:9.2f}x{share}", flush=True)


GROUPS = {
    "products": product_cases,
    "layers": layer_cases,
    "attention": attention_cases,
    "convolution": convolution_cases,
    "elementwise": elementwise_cases,
    "sequences": sequence_cases,
    "loss": loss_cases,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    parser.add_argument("--limits", type=Path, default=DEFAULT_PROGRAM, help="the limits program")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    limits = measure_limits(arguments.limits)
    model = nn.Linear(1, 1)
    optimizer, config = stoker.SGD(model.parameters()), stoker.AcceleratorConfig(dtype="fp32")
    scope = stoker.Accelerator(model, optimizer, None, config, device="cpu").scope
    print(f"{'':46}{'Stoker ms':>10}{'torch ms':>10}{'speed-up':>10}")
    for group in arguments.groups:
        for case in GROUPS[group](scope):
            run(case, limits, arguments.seconds)


if __name__ == "__main__":
    main()
