"""Tensors to codes and scales, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker import _C


def quantize_row_q8_0(t: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise to Q8_0 as ggml does: int8 codes in the shape of `t`, and an fp16 scale per 32."""
    packed = _C.quantize(t, "q8_0")
    return packed.codes, packed.scales


def dequantize_row_q8_0(
    codes: Tensor, scales: Tensor, shape: Sequence[int] | None = None
) -> Tensor:
    """Turn Q8_0 codes and scales into fp32 values, by default in the shape of the codes."""
    return _C.Quantized("q8_0", codes, scales, shape).dequantize(torch.float32)


def quantize_row_nf4(t: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise to NF4 as bitsandbytes does: two codes to a byte, and an fp32 scale per 64.

    The codes have the shape of `t`, with its last size halved. If that size is odd they are one
    column, and only their attribute `original_shape` tells the shape.
    """
    packed = _C.quantize(t, "nf4")
    codes = packed.codes
    if packed.scales.dim() > 1:
        vars(codes)["original_shape"] = tuple(t.shape)
    return codes, packed.scales


def dequantize_row_nf4(codes: Tensor, scales: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Turn NF4 codes and scales into fp32 values, by default in the original tensor's shape."""
    shape = getattr(codes, "original_shape", None) if shape is None else shape
    return _C.Quantized("nf4", codes, scales, shape).dequantize(torch.float32)


def straight_through(t: Tensor, format: str = "q8_0") -> Tensor:
    """Round `t` to `"q8_0"` or `"nf4"`, with the gradient of the identity, to train quantised."""
    return _C.straight_through(t, format)
