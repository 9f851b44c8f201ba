"""Tensors to codes and scales, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker import _C


def quantize_row_q8_0(t: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes in the shape of `t`, and an fp16 scale for each 32 of them, as ggml makes them."""
    packed = _C.quantize(t, "q8_0")
    return packed.codes, packed.scales


def dequantize_row_q8_0(
    codes: Tensor, scales: Tensor, shape: Sequence[int] | None = None
) -> Tensor:
    """fp32 values, by default in the shape of the codes."""
    return _C.Quantized("q8_0", codes, scales, shape).dequantize(torch.float32)


def quantize_row_nf4(t: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes to a byte, and an fp32 scale for each 64 of them, as bitsandbytes makes them.

    The codes have the shape of `t`, with its last size halved. If that size is odd they are one
    column, and only their attribute `original_shape` tells the shape.
    """
    packed = _C.quantize(t, "nf4")
    codes = packed.codes
    if packed.scales.dim() > 1:
        vars(codes)["original_shape"] = tuple(t.shape)
    return codes, packed.scales


def dequantize_row_nf4(codes: Tensor, scales: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """fp32 values, by default in the shape of the tensor that was quantised."""
    shape = getattr(codes, "original_shape", None) if shape is None else shape
    return _C.Quantized("nf4", codes, scales, shape).dequantize(torch.float32)


def straight_through(t: Tensor, format: str = "q8_0") -> Tensor:
    """The values that `t` has once quantised, with the gradient of the identity."""
    return _C.straight_through(t, format)
