"""Quantised tensors as implicit values, with rules for the matmuls that read them packed."""

import copy
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import _C
from stoker.implicit._rules import register
from stoker.implicit._value import ArrayValue, materialized


class QuantizedArray(ArrayValue):
    format: ClassVar[str]

    def __init__(self, tensor: Tensor) -> None:
        packed = _C.quantize(materialized(tensor), self.format)
        self._hold(packed, tensor.shape, tensor.dtype)

    @classmethod
    def holding(
        cls, packed: _C.Quantized, shape: torch.Size, dtype: torch.dtype
    ) -> "QuantizedArray":
        array = cls.__new__(cls)
        array._hold(packed, shape, dtype)
        return array

    def _hold(self, packed: _C.Quantized, shape: torch.Size, dtype: torch.dtype) -> None:
        self.codes, self.scales = packed.codes, packed.scales
        self.shape, self.dtype = shape, dtype
        self._is_transposed = False

    def _packed(self) -> _C.Quantized:
        shape = self.shape[::-1] if self._is_transposed else self.shape
        return _C.Quantized(self.format, self.codes, self.scales, shape)

    def _moved_to(self, device: torch.device) -> "QuantizedArray":
        moved = copy.copy(self)
        moved.codes, moved.scales = self.codes.to(device), self.scales.to(device)
        return moved

    def _with_dtype(self, dtype: torch.dtype) -> "QuantizedArray":
        cast = copy.copy(self)
        cast.dtype = dtype
        return cast

    def materialize(self) -> Tensor:
        tensor = self._packed().dequantize(self.dtype)
        return tensor.t() if self._is_transposed else tensor


class Array8B(QuantizedArray):
    """A frozen tensor in Q8_0, with its shape and dtype."""

    format = "q8_0"
    """The name of its format."""


class ArrayNF4(QuantizedArray):
    """A frozen tensor in NF4, with its shape and dtype."""

    format = "nf4"
    """The name of its format."""


def _packed_matmul(
    input: Tensor, weight: QuantizedArray, bias: Tensor | None, transpose: bool
) -> Any:
    """input @ weight + bias. Odd shapes are left to torch, which broadcasts or words the error."""
    shape = weight.shape[::-1] if transpose else weight.shape
    if len(shape) != 2 or input.shape[-1:] != shape[:1]:
        return NotImplemented
    if bias is not None and bias.shape != shape[1:]:
        return NotImplemented
    input, bias = materialized((input, bias))
    return weight._packed().multiply(input, bias, transpose != weight._is_transposed)


@register(F.linear)
def _linear(input: Tensor, weight: QuantizedArray, bias: Tensor | None = None) -> Any:
    return _packed_matmul(input, weight, bias, transpose=True)


@register(torch.addmm)
def _addmm(input: Tensor, mat1: Tensor, mat2: QuantizedArray) -> Any:
    return _packed_matmul(mat1, mat2, input, transpose=False) if mat1.dim() == 2 else NotImplemented


@register(torch.matmul)
def _matmul_on_left(input: QuantizedArray, other: Tensor) -> Any:
    if other.dim() < 2:
        return _packed_matmul(other, input, None, transpose=True)
    result = _packed_matmul(other.mT, input, None, transpose=True)
    return result if result is NotImplemented else result.mT.contiguous()


@register(torch.matmul)
def _matmul(input: Tensor, other: QuantizedArray) -> Any:
    return _packed_matmul(input, other, None, transpose=False)


@register(torch.mm)
def _mm(input: Tensor, mat2: Tensor) -> Any:
    is_ours = isinstance(input, QuantizedArray) or isinstance(mat2, QuantizedArray)
    return input @ mat2 if is_ours and input.dim() == mat2.dim() == 2 else NotImplemented


@register("T")
@register("mT")
@register(torch.t)
@register(torch.transpose)
def _transpose(input: QuantizedArray, dim0: int = 0, dim1: int = 1) -> Any:
    if len(input.shape) != 2 or sorted((dim0, dim1)) not in ([0, 1], [-2, -1], [-1, 0], [-2, 1]):
        return NotImplemented
    result = copy.copy(input)
    result.shape, result._is_transposed = torch.Size(input.shape[::-1]), not input._is_transposed
    return result
