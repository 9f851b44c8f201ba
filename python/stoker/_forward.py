"""A user's forward function, as the engine calls it: perhaps several times, on a batch's pieces."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from stoker import _surroundings, _tree
from stoker._counting import Counter, with_count

ForwardFn = Callable[[Any, Any], Any]
Leaf = Tensor | float
_LEAVES = (Tensor, float, int)


class Forward:
    """`cast` gives an output's tensors the type that a policy names."""

    def __init__(
        self,
        model: nn.Module,
        forward_fn: ForwardFn,
        counter: Counter | None = None,
        cast: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._model, self._forward_fn, self._cast = model, forward_fn, cast
        self._counter = counter or Counter(model)

    def __call__(self, batch: Any) -> tuple[Any, Any, list[Leaf]]:
        """The output with its count, the same detached, and the leaves of that."""
        _surroundings.keep(self._model, self._forward_fn, batch)
        output, count = self._counter.call(lambda: self._forward_fn(self._model, batch), batch)
        leaves: list[Leaf] = []

        def detach(leaf: Leaf) -> Leaf:
            if isinstance(leaf, Tensor):
                leaf = self._cast(leaf.detach()) if self._cast else leaf.detach()
            leaves.append(leaf)
            return leaf

        return with_count(output, count), _tree.map_instances(_LEAVES, detach, output), leaves


def with_leaves(output: Any, leaves: list[Leaf], count: float) -> Any:
    """One piece's output, with the leaves and the count of the whole batch."""
    remaining = iter(leaves)

    def replace(old: Leaf) -> Leaf:
        """The engine has only floats, so a number that has not changed keeps its type."""
        new = next(remaining)
        return old if not isinstance(old, Tensor) and old == new else new

    output = _tree.map_instances(_LEAVES, replace, output)
    key: Any = "count" if isinstance(output, Mapping) else 1
    given = _tree.entries(output).get(key)
    if given is None or given == count:
        return output
    return _tree.rebuilt(output, {key: int(count) if count.is_integer() else count})
