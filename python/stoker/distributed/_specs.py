"""Which dimensions of a tensor are split over which axes."""

import re
from collections.abc import Sequence
from typing import Any

from stoker import _C

Entry = str | tuple[str, ...] | None
Rules = Sequence["tuple[str | re.Pattern[str], PartitionSpec] | str"]

BATCH = ("dp", "fsdp", "ep")
"""The usual axes for the samples."""
LENGTH = "sp"
"""The usual axis for the sequence."""
EMBED = "fsdp"
"""The usual axis for the model's width."""
HEAD = KV_HEAD = MLP = VOCAB = "tp"
"""The usual axis for attention heads, an MLP's hidden width and the vocabulary."""
EXPERT = "ep"
"""The usual axis for the experts."""


class PartitionSpec(tuple[Entry, ...]):
    """How a tensor is sharded: for each dimension, None, an axis of the mesh, or a tuple of axes.

    Later dimensions are not split.
    """

    def __new__(cls, *dims: Entry) -> "PartitionSpec":
        for dim in dims:
            names = dim if isinstance(dim, tuple) else () if dim is None else (dim,)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"a dimension takes None, an axis or a tuple of axes, not {dim!r}")
        spec = super().__new__(cls, dims)
        _C.checked_spec(spec.text())
        return spec

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"PartitionSpec({', '.join(map(repr, self))})"

    @classmethod
    def from_text(cls, text: str) -> "PartitionSpec":
        """Read text such as `"tp,None"` or `"dp+fsdp"`."""
        dims = [dim.split("+") for dim in _C.checked_spec(text).split(",") if dim]
        return cls(*(None if d == ["None"] else d[0] if len(d) == 1 else tuple(d) for d in dims))

    def text(self) -> str:
        """What `from_text` reads."""
        return ",".join("+".join(dim) if isinstance(dim, tuple) else str(dim) for dim in self)

    def as_rule(self, pattern: str | re.Pattern[str]) -> str:
        """The text in which a config holds a rule, such as `"q_proj -> tp,None"`."""
        if isinstance(pattern, re.Pattern) and pattern.flags != re.UNICODE:
            raise ValueError(f"a partition rule cannot have flags, but got {pattern!r}")
        return f"{pattern if isinstance(pattern, str) else pattern.pattern} -> {self.text()}"


ColumnWise = PartitionSpec("tp", None)
"""Splits a linear layer by its outputs, and an embedding by its vocabulary."""
RowWise = PartitionSpec(None, "tp")
"""Splits a linear layer by its inputs, and an embedding by its features."""
Replicated = PartitionSpec()
"""Keeps a tensor whole on every rank."""


def llama_rules() -> list[tuple[str, PartitionSpec]]:
    """Tensor-parallel rules for Hugging Face's Llama, and models with the same layer names."""
    pairs = (rule.rsplit(" -> ", 1) for rule in _C.llama_rules())
    return [(pattern, PartitionSpec.from_text(spec)) for pattern, spec in pairs]
