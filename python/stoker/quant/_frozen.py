"""Layers with a quantised weight. They keep their behaviour, hooks and place in the model."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from stoker import _C
from stoker.implicit._quantized import Array8B, ArrayNF4, QuantizedArray
from stoker.quant import _traced

Model = TypeVar("Model", bound=nn.Module)

_ARRAYS: dict[str, type[QuantizedArray]] = {array.format: array for array in (Array8B, ArrayNF4)}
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
        plain: Any = type(layer)
        layer.__class__ = _quantized_class(plain)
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


def quantized_layers(model: nn.Module) -> dict[str, list[Any]]:
    """The format, shape and dtype of each such layer's weight, which its state dict lacks."""
    return {
        name: [layer._weight_format, list(layer._weight_shape), layer._weight_like.dtype]
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedLayer)
    }


def dequantized(state: dict[str, Any], layers: dict[str, list[Any]]) -> dict[str, Any]:
    """The state dict that `dequantize_frozen` would leave, given `quantized_layers`."""
    state = dict(state)
    for name, (format, shape, dtype) in layers.items():
        codes, scales = (state.pop(f"{name}.{format}_{part}") for part in ("codes", "scales"))
        packed = _C.weight_in(format, codes, scales, shape)
        array = _ARRAYS[format].holding(packed, torch.Size(shape), dtype)
        state[f"{name}.weight"] = array.materialize()
    return state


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
            raise RuntimeError(f"a quantised layer's weight cannot be replaced; {_HOW_TO_WRITE}")
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_layer, (self._plain_class,), super().__getstate__()  # type: ignore[no-untyped-call]

    def _get_name(self) -> str:
        return f"{self._plain_class.__name__}[{self._weight_format}]"

    def _buffer_names(self) -> tuple[str, str]:
        return f"{self._weight_format}_codes", f"{self._weight_format}_scales"

    def _packed(self) -> _C.Quantized:
        codes, scales = self._buffer_names()
        format, shape = self._weight_format, self._weight_shape
        return _C.weight_in(format, getattr(self, codes), getattr(self, scales), shape)

    def _array(self) -> QuantizedArray:
        kind = _ARRAYS[self._weight_format]
        array = kind.holding(self._packed(), self._weight_shape, self._weight_like.dtype)
        array._how_to_write = _HOW_TO_WRITE
        return array


@functools.cache
def _quantized_class(plain: Any) -> type[QuantizedLayer]:
    is_linear = issubclass(plain, nn.Linear)

    def forward(self: Any, input: Tensor) -> Any:
        """What the class's own would come to, without the cost of going through `weight`."""
        if type(input) is not Tensor:
            return plain.forward(self, input)
        if torch.compiler.is_dynamo_compiling():
            codes, scales = (getattr(self, name) for name in self._buffer_names())
            layout = self._weight_format, list(self._weight_shape), is_linear
            return _traced.multiply(input, self.bias, codes, scales, *layout)
        return self._packed().multiply(input, self.bias, is_linear)

    members: dict[str, Any] = {"_plain_class": plain}
    if any(plain.forward is kind.forward for kind in _linear_classes()):
        members["forward"] = forward
    return type(f"Quantized{plain.__name__}", (QuantizedLayer, plain), members)


def _new_layer(plain: Any) -> QuantizedLayer:
    return object.__new__(_quantized_class(plain))


def _linear_classes() -> tuple[type[nn.Module], ...]:
    # A model that has a Conv1D has imported its module.
    return nn.Linear, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)


def _convertible_weight(module: nn.Module) -> Tensor | None:
    if not isinstance(module, _linear_classes()):
        return None
    # MultiheadAttention would dequantise all of its output layer, and keep that for backward.
    if isinstance(module, NonDynamicallyQuantizableLinear):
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
