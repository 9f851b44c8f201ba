"""Lets the engine own what a forward function returns, when it may call that more than once."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from stoker import _surroundings, _tree
from stoker._counting import Counter, with_count

ForwardFn = Callable[[Any, Any], Any]
Leaf = Tensor | float


class _Hole:
    def __init__(self, leaf: Leaf) -> None:
        self.number = None if isinstance(leaf, Tensor) else leaf

    def filled(self, leaf: Leaf) -> Leaf:
        """The engine has only floats, so a number that has not changed keeps its type."""
        return self.number if self.number is not None and self.number == leaf else leaf


class LeafForward:
    """Calls `forward_fn` on a batch's tensors. It keeps only the shape of the result, so that a
    pass which the engine drops leaves nothing in memory.
    """

    def __init__(
        self, model: nn.Module, batch: Any, forward_fn: ForwardFn, counter: Counter | None = None
    ) -> None:
        self.model, self.batch, self.forward_fn = model, batch, forward_fn
        self._counter = counter or Counter(model)
        self._shape: Any = None

    def __call__(self, tensors: list[Tensor]) -> tuple[Any, list[Leaf]]:
        _surroundings.keep(self.model, self.forward_fn, self.batch)
        batch = _tree.with_tensors(self.batch, tensors)
        output, count = self._counter.call(lambda: self.forward_fn(self.model, batch), batch)
        leaves: list[Leaf] = []

        def take(leaf: Leaf) -> _Hole:
            leaves.append(leaf)
            return _Hole(leaf)

        self._shape = _tree.map_instances((Tensor, float, int), take, output)
        return with_count(output, count), leaves

    def output(self, leaves: list[Leaf], count: float) -> Any:
        """The result with these leaves. The count of a batch that ran in pieces is their sum."""
        remaining = iter(leaves)
        shape = self._shape
        output = _tree.map_instances(_Hole, lambda hole: hole.filled(next(remaining)), shape)
        key: Any = "count" if isinstance(shape, Mapping) else 1
        given = _tree.entries(output).get(key)
        if given is None or given == count:
            return output
        return _tree.rebuilt(output, {key: int(count) if count.is_integer() else count})
