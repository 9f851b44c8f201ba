"""Layers whose weight is implicit. They keep their class's forward, hooks and place in the model."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from stoker import _C
from stoker.implicit import Array8B, ArrayNF4

Model = TypeVar("Model", bound=nn.Module)

_ARRAYS = {array.format: array for array in (Array8B, ArrayNF4)}
_HOW_TO_WRITE = "to merge adapters or change weights, first call stoker.quant.dequantize_frozen"


def quantize_frozen(model: Model, format: str = "nf4", *, skip: Iterable[str] = ()) -> Model:
    """Quantises the weight of each frozen `nn.Linear` and Hugging Face `Conv1D`, in place.

    `format` is "nf4" or "q8_0". Left alone are the modules that `skip` names ("lm_head", "h.0"),
    peft's adapters, and a weight that is tied to an embedding. Returns the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, but got a {type(model).__name__}")
    format = _C.quantized_format(format)
    modules = list(model.named_modules(remove_duplicate=False))
    adapters = _adapters_in(model)
    facts = [
        (
            name,
            [*module.parameters(recurse=False), *module.buffers(recurse=False)],
            None if module in adapters else _convertible_weight(module),
        )
        for name, module in modules
    ]
    skipped = [skip] if isinstance(skip, str) else list(skip)
    conversions = _C.plan_conversions(facts, format, skipped)
    for layer, buffers in {modules[index][1]: buffers for index, buffers in conversions}.items():
        weight = layer._parameters.pop("weight")
        assert weight is not None
        for name, buffer in buffers:
            layer.register_buffer(name, buffer)
        layer.register_buffer("_weight_like", weight.new_empty(0), persistent=False)
        vars(layer).update(_weight_format=format, _weight_shape=weight.shape)
        layer.__class__ = _quantized_class(type(layer))
    return model


def dequantize_frozen(model: Model) -> Model:
    """Gives each quantised layer an ordinary frozen weight of the values that it computes with."""
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):
            weight = nn.Parameter(layer._array().materialize(), requires_grad=False)
            for name in (*layer._buffer_names(), "_weight_like", "_weight_format", "_weight_shape"):
                delattr(layer, name)
            layer.__class__ = layer._plain_class  # type: ignore[assignment]
            layer._parameters = {"weight": weight, **layer._parameters}
    return model


class QuantizedLayer(nn.Module):
    """Mixed into a layer's class, so that peft and others still know the layer for what it is."""

    _plain_class: type[nn.Module]
    _weight_format: str
    _weight_shape: torch.Size
    _weight_like: Tensor  # Empty. It follows casts of the model, and gives the weight its dtype.

    @property
    def weight(self) -> Tensor:
        return self._array().as_tensor()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        # peft gives a layer its own weight back when it unloads an adapter.
        codes = getattr(getattr(value, "value", None), "codes", None)
        if codes is not self._buffers[self._buffer_names()[0]]:
            raise TypeError(f"a quantised layer's weight cannot be replaced; {_HOW_TO_WRITE}")
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_layer, (self._plain_class,), self.__getstate__()

    def _get_name(self) -> str:
        return f"{self._plain_class.__name__}[{self._weight_format}]"

    def _buffer_names(self) -> tuple[str, str]:
        return f"{self._weight_format}_codes", f"{self._weight_format}_scales"

    def _array(self) -> Array8B | ArrayNF4:
        codes, scales = (getattr(self, name) for name in self._buffer_names())
        packed = _C.weight_in(self._weight_format, codes, scales, self._weight_shape)
        array: Any = object.__new__(_ARRAYS[self._weight_format])
        array._hold(packed, self._weight_shape, self._weight_like.dtype)
        array._how_to_write = _HOW_TO_WRITE
        return array  # type: ignore[no-any-return]


@functools.cache
def _quantized_class(plain: type[nn.Module]) -> type[QuantizedLayer]:
    return type(f"Quantized{plain.__name__}", (QuantizedLayer, plain), {"_plain_class": plain})


def _new_layer(plain: type[nn.Module]) -> QuantizedLayer:
    return object.__new__(_quantized_class(plain))


def _convertible_weight(module: nn.Module) -> Tensor | None:
    # A model that has a Conv1D has imported its module.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    # MultiheadAttention would dequantise all of its output layer, and keep that for backward.
    if not isinstance(module, (nn.Linear, conv1d)) or isinstance(
        module, NonDynamicallyQuantizableLinear
    ):
        return None
    weight = module._parameters.get("weight")
    return weight if type(weight) is nn.Parameter and weight.is_floating_point() else None


def _adapters_in(model: nn.Module) -> set[nn.Module]:
    holders = [
        getattr(layer, name, None)
        for layer in model.modules()
        for name in getattr(type(layer), "adapter_layer_names", ())
    ]
    return {part for each in holders if isinstance(each, nn.Module) for part in each.modules()}
