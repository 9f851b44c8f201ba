"""A quantised layer's matmul as one op, which torch.compile can put in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker import _C


@torch.library.custom_op("stoker::quantized_matmul", mutates_args=())
def _matmul(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    shape: Sequence[int],
    is_transposed: bool,
) -> Tensor:
    return _C.weight_in(format, codes, scales, shape).multiply(input, None, is_transposed)


@_matmul.register_fake
def _empty_result(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    shape: Sequence[int],
    is_transposed: bool,
) -> Tensor:
    return input.new_empty((*input.shape[:-1], shape[0 if is_transposed else 1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, *ctx.layout = inputs
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    format, shape, is_transposed = ctx.layout
    return _matmul(gradient, *ctx.saved_tensors, format, shape, not is_transposed), *[None] * 5


_matmul.register_autograd(_backward, setup_context=_save)


def multiply(input: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    """`weight` is the rest of the op's arguments. Compiled code runs with autocast off."""
    if torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64:
        input = input.to(torch.get_autocast_dtype(input.device.type))
    result: Tensor = _matmul(input, *weight)
    return result if bias is None else (result + bias).to(result.dtype)
