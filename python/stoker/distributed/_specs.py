"""Which dimensions of a tensor are split over which axes."""

import re
from collections.abc import Sequence
from typing import Any

from stoker import _C

Entry = str | tuple[str, ...] | None
Rules = Sequence["tuple[str | re.Pattern[str], PartitionSpec] | str"]

# The axes that a dimension of each meaning is usually split over.
BATCH = ("dp", "fsdp", "ep")
LENGTH = "sp"
EMBED = "fsdp"
HEAD = KV_HEAD = MLP = VOCAB = "tp"
EXPERT = "ep"


class PartitionSpec(tuple[Entry, ...]):
    """For each dimension: None, an axis, or a tuple of axes. Later dimensions are not split."""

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
        dims = [dim.split("+") for dim in _C.checked_spec(text).split(",") if dim]
        return cls(*(None if d == ["None"] else d[0] if len(d) == 1 else tuple(d) for d in dims))

    def text(self) -> str:
        return ",".join("+".join(dim) if isinstance(dim, tuple) else str(dim) for dim in self)

    def as_rule(self, pattern: str | re.Pattern[str]) -> str:
        """The text in which a config holds the rule."""
        if isinstance(pattern, re.Pattern) and pattern.flags != re.UNICODE:
            raise ValueError(f"a partition rule cannot have flags, but got {pattern!r}")
        return f"{pattern if isinstance(pattern, str) else pattern.pattern} -> {self.text()}"


ColumnWise = PartitionSpec("tp", None)
"""For a linear layer's weight, whose rows are its outputs, and for an embedding's words."""
RowWise = PartitionSpec(None, "tp")
Replicated = PartitionSpec()


def llama_rules() -> list[tuple[str, PartitionSpec]]:
    """For Hugging Face's Llama, and the models that name their layers as it does."""
    pairs = (rule.rsplit(" -> ", 1) for rule in _C.llama_rules())
    return [(pattern, PartitionSpec.from_text(spec)) for pattern, spec in pairs]
