"""Values that stand in for tensors, and become real ones only for an op that has no rule."""

from stoker.implicit._quantized import Array8B, ArrayNF4
from stoker.implicit._rules import register
from stoker.implicit._value import ArrayValue, implicit

__all__ = ["Array8B", "ArrayNF4", "ArrayValue", "implicit", "register"]
