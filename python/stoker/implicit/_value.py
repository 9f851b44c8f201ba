"""An implicit value, and the wrapper subclass of Tensor that carries it through torch."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from stoker import _tree
from stoker.implicit._rules import Implicit, rules_for

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_WRITERS = {f"__i{name}__" for name in [*_OPERATORS, "div", "xor"]} | {"__setitem__", "__set__"}
_CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type_as"}
_PROPERTIES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag", "data"}
_METHODS_WITHOUT_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "stride", "__hash__", "__dir__"),
}


class ArrayValue(Implicit, ABC):
    """A tensor that is kept in another form. Set its fields in `__init__`; define `materialize`.

    Gradients reach the fields through `materialize` and through rules. `shape` and `dtype` are
    learnt by materialising once, unless both are set.
    """

    shape: torch.Size
    """The shape of the tensor that it stands for."""
    dtype: torch.dtype
    """The type of the tensor that it stands for."""
    _how_to_write = "materialize() it first"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # @dataclass would compare the fields and drop the hash, unless the class has its own.
        for name in {"__eq__", "__hash__"} - vars(cls).keys():
            setattr(cls, name, getattr(cls, name))

    @abstractmethod
    def materialize(self) -> Tensor:
        """Compute the tensor that this stands for. A subclass must define it."""

    def as_tensor(self) -> Tensor:
        """The tensor without storage that `implicit` passes on."""
        tracked = [tensor for tensor in tensors_in(self) if tensor.requires_grad]
        if not tracked or torch._C._are_functorch_transforms_active():
            return _WrapperTensor(self)
        wrapper: Tensor = _GradientToFields.apply(self, *tracked)
        return wrapper

    def _moved_to(self, device: torch.device) -> "ArrayValue | None":
        """The same on another device, if the class knows how."""
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name) or vars(self).get("_is_probed"):
            raise AttributeError(f"'{type(self).__name__}' has no attribute '{name}'")
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(op, args, kwargs or {})


def _forward_to_tensor(name: str) -> None:
    def method(self: ArrayValue, *args: Any) -> Any:
        return getattr(self.as_tensor(), name)(*args)

    setattr(ArrayValue, name, method)


for _name in _OPERATORS:
    _forward_to_tensor(f"__{_name}__")
    _forward_to_tensor(f"__r{_name}__")
for _name in ("neg", "abs", "invert", "getitem", "lt", "le", "gt", "ge", "eq", "ne"):
    _forward_to_tensor(f"__{_name}__")
for _name in ("bool", "int", "float", "len", "iter", "contains"):
    _forward_to_tensor(f"__{_name}__")


def implicit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Gives `function` a tensor in the place of each `ArrayValue` in its arguments, at any depth.

    Such a tensor in its result comes back as its `ArrayValue`.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        tensors, named = _with_wrappers((args, kwargs))
        result: Result = with_values(function(*tensors, **named))
        return result

    return wrapped


def materialized(tree: Any) -> Any:
    """`tree`, with real tensors in the place of implicit ones."""
    return _tree.map_instances(ArrayValue, _real_tensor, with_values(tree))


def tensors_in(value: ArrayValue) -> list[Tensor]:
    """Those in its fields, at any depth."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_fields(note, value)
    return found


def _map_fields(change: Callable[[Tensor], Tensor], value: ArrayValue) -> ArrayValue:
    """A copy, with `change` applied to each of `tensors_in(value)`."""

    def change_all(fields: dict[str, Any]) -> Any:
        return _tree.map_instances((Tensor, ArrayValue, nn.Module), change_field, fields)

    def change_field(field: Tensor | ArrayValue | nn.Module) -> Any:
        if not isinstance(field, nn.Module):
            return change(field) if isinstance(field, Tensor) else _map_fields(change, field)
        module = object.__new__(type(field))  # A parametrised module refuses copy.copy.
        state = {name: vars(field)[name] for name in ("_parameters", "_buffers", "_modules")}
        vars(module).update(vars(field) | change_all(state))
        return module

    changed = copy.copy(value)
    for name, field in change_all(_tree.attributes_of(value)).items():
        object.__setattr__(changed, name, field)  # The class may be frozen.
    return changed


def _real_tensor(value: ArrayValue) -> Tensor:
    tensor = value.materialize()
    if isinstance(tensor, (ArrayValue, _WrapperTensor)):
        return _real_tensor(with_values(tensor))
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{type(value).__name__}.materialize() must return a tensor, "
            f"but gave a {type(tensor).__name__}"
        )
    for name in ("shape", "dtype"):
        if (declared := _declared(value, name)) not in (None, getattr(tensor, name)):
            raise ValueError(
                f"a {type(value).__name__} has the {name} {declared}, but its materialize() gave "
                f"{getattr(tensor, name)}; make them agree"
            )
    return tensor


def _declared(value: ArrayValue, name: str) -> Any:
    try:
        declared = object.__getattribute__(value, name)
    except AttributeError:
        return None
    return tuple(declared) if name == "shape" and declared is not None else declared


def _describe(value: ArrayValue) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    fields = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors_in(value)]
    shape, dtype = _declared(value, "shape"), _declared(value, "dtype")
    if shape is not None and dtype is not None:
        default = fields[0][2] if fields else torch.get_default_device()
        return shape, dtype, torch.device(_declared(value, "device") or default)
    known = vars(value).get("_description")
    if known is None or known[0] != fields:
        vars(value)["_is_probed"] = True  # Else a materialize() that reads `shape` would recur.
        try:
            with torch.no_grad():
                tensor = _real_tensor(value)
        finally:
            del vars(value)["_is_probed"]
        known = vars(value)["_description"] = fields, (tensor.shape, tensor.dtype, tensor.device)
    description: tuple[tuple[int, ...], torch.dtype, torch.device] = known[1]
    return description


class _WrapperTensor(Tensor):
    value: ArrayValue

    def __new__(cls, value: ArrayValue) -> "_WrapperTensor":
        shape, dtype, device = _describe(value)
        wrapper: _WrapperTensor = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device
        )
        wrapper.value = value
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self.value).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(op, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from C++ code that is handed a wrapper."""
        if op._schema.is_mutable and isinstance(args[0], _WrapperTensor):
            _refuse_write(op.__name__, args[0].value)
        args, kwargs = materialized((args, kwargs or {}))
        return op(*args, **kwargs)


class _GradientToFields(torch.autograd.Function):
    """Takes a wrapper's gradient to the fields. Ops bypass it, since they are given the fields;
    it serves what takes the wrapper as it is, such as another autograd function."""

    @staticmethod
    def forward(context: Any, value: ArrayValue, *tracked: Tensor) -> Tensor:
        context.value = value
        return _WrapperTensor(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        with torch.enable_grad():
            # By aliases, so that a field that was made from another is not counted twice.
            value = _map_fields(lambda tensor: tensor.view_as(tensor), context.value)
            tensor = _real_tensor(value)
        aliases = [alias for alias in tensors_in(value) if alias.requires_grad]
        return None, *torch.autograd.grad(
            tensor, aliases, gradient, create_graph=torch.is_grad_enabled(), allow_unused=True
        )


def _with_wrappers(tree: Any) -> Any:
    return _tree.map_instances(ArrayValue, ArrayValue.as_tensor, tree)


def with_values(tree: Any) -> Any:
    return _tree.map_instances(_WrapperTensor, lambda wrapper: wrapper.value, tree)


def _refuse_write(name: str, value: ArrayValue) -> NoReturn:
    kind = type(value).__name__
    # Python would take a TypeError from `+=` as a request to try `+`.
    raise RuntimeError(f"{name} cannot write to an implicit tensor ({kind}); {value._how_to_write}")


def _check_writes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    written = [kwargs.get("out")]
    if name in _WRITERS or kwargs.get("inplace") or (name.endswith("_") and name[-2:] != "__"):
        written.append(args[0] if args else next(iter(kwargs.values())))
    _tree.map_instances(ArrayValue, functools.partial(_refuse_write, name), written)


def _freezes(op: Any, name: str, args: tuple[Any, ...]) -> bool:
    sets_flag = name == "requires_grad_" or op == Tensor.requires_grad.__set__  # type: ignore[attr-defined]
    return (name == "detach" and len(args) == 1) or (sets_flag and args[1:] == (False,))


def _converted(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ArrayValue | None:
    """The value, if a cast or a move can leave it implicit. An empty tensor shows what it does."""
    if not (args and isinstance(value := args[0], ArrayValue)) or "memory_format" in kwargs:
        return None
    _, dtype, device = _describe(value)
    before = torch.empty(0, dtype=dtype, device=device)
    after = op(before, *materialized(args[1:]), **materialized(kwargs))
    if after is before:
        return value
    return (
        value._moved_to(after.device) if after.dtype == dtype and after.device != device else None
    )


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_property = getattr(op, "__name__", "") == "__get__"
    rule_key = op.__self__ if is_property else op
    name = getattr(rule_key, "__name__", "").partition(".")[0]
    if name not in _PROPERTIES_WITH_VALUES if is_property else name in _METHODS_WITHOUT_VALUES:
        wrappers = _with_wrappers(args)
        with torch._C.DisableTorchFunctionSubclass():
            return op(*wrappers, **kwargs)

    args, kwargs = with_values((tuple(args), kwargs))
    for rule in rules_for(rule_key, args, kwargs):
        if (result := rule(*args, **kwargs)) is not NotImplemented:
            return _with_wrappers(result)
    if _freezes(op, name, args) and not any(each.requires_grad for each in tensors_in(args[0])):
        return args[0].as_tensor()
    if name in _CONVERSIONS and (kept := _converted(op, args, kwargs)) is not None:
        return kept.as_tensor()
    _check_writes(name, args, kwargs)
    if name == "data":  # It stays implicit, so that a write to it is refused.
        return _WrapperTensor(_map_fields(Tensor.detach, args[0]))
    args, kwargs = materialized((args, kwargs))
    return op(*args, **kwargs)
