"""Times a linear layer's forward and backward passes on each tile that this CPU has, and in torch.

The weights are fp32, so the bf16 figures include every cast. The small shapes lie on either side
of the limits below which Stoker prefers multiply-adds to a matrix unit.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from turns import Timed, seconds, take_turns

import stoker

# Rows, inputs and outputs.
SHAPES = [
    (1024, 768, 3072),
    (524, 960, 960),
    (174, 512, 512),
    (256, 768, 12_288),
    (64, 1024, 1024),
    (48, 1024, 1024),
    (20, 1024, 1024),
    (2048, 64, 64),
    (2048, 48, 48),
    (524, 16, 2560),
    (524, 8, 2560),
]


def gigaflops(
    shape: tuple[int, int, int], dtype: str, tiles: list[str], duration: float
) -> list[float]:
    """For each tile, and last for torch."""
    rows, inputs, outputs = shape
    layer, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs, requires_grad=True)
    upstream = torch.randn(rows, outputs).to(torch.bfloat16 if dtype == "bf16" else torch.float32)
    config = stoker.AcceleratorConfig(dtype=dtype, verbose=False)
    accelerator = stoker.Accelerator(
        layer, stoker.SGD(layer.parameters()), None, config, device="cpu"
    )

    def passes(scope: Callable[[], AbstractContextManager[object]]) -> tuple[Tensor, ...]:
        with scope():
            output = layer(x).relu_()  # So that a wide result is not deferred.
        return torch.autograd.grad(output, [x, *layer.parameters()], upstream)

    def on_tile(name: str) -> float:
        stoker.pin_cpu_variant(name)
        passes(accelerator.scope)  # The kernels check themselves again.
        return seconds(partial(passes, accelerator.scope))

    autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=dtype == "bf16")
    contenders: list[Timed] = [partial(on_tile, name) for name in tiles]
    times = take_turns([*contenders, partial(seconds, partial(passes, autocast))], duration)
    return [6e-9 * rows * inputs * outputs / statistics.median(each) for each in times]


def main() -> None:
    variants = stoker.cpu_variants()
    units = [name for name in variants if name in ("amx", "avx512_bf16")]
    vectors = next(name for name in variants if name not in units)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", nargs="+", default=[*units, vectors], help="as STOKER_CPU")
    parser.add_argument("--dtypes", nargs="+", choices=["bf16", "fp32"], default=["bf16", "fp32"])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each shape")
    arguments = parser.parse_args()

    for dtype in arguments.dtypes:
        print(f"{dtype + ', GFLOP/s':24}", *(f"{name:>12}" for name in [*arguments.tiles, "torch"]))
        for shape in SHAPES:
            rates = gigaflops(shape, dtype, arguments.tiles, arguments.seconds)
            name = "{} x {} to {}".format(*shape)
            print(f"{name:24}", *(f"{rate:12.0f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
