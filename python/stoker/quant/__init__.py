"""Q8_0 and NF4: tensors in blocks of codes that share a scale, and layers that keep them so."""

from stoker.quant._frozen import dequantize_frozen, quantize_frozen
from stoker.quant._rows import (
    dequantize_row_nf4,
    dequantize_row_q8_0,
    quantize_row_nf4,
    quantize_row_q8_0,
    straight_through,
)

__all__ = [
    "dequantize_frozen",
    "dequantize_row_nf4",
    "dequantize_row_q8_0",
    "quantize_frozen",
    "quantize_row_nf4",
    "quantize_row_q8_0",
    "straight_through",
]
