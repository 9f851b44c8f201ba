"""A user's forward function, as the engine calls it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from stoker import _C, _surroundings, _tree
from stoker._counting import Counter, with_count

ForwardFn = Callable[[Any, Any], Any]
Leaf = Tensor | float


class Forward:
    """For an executor that makes one pass a batch. `keep` gets the output at once."""

    def __init__(
        self,
        model: nn.Module,
        forward_fn: ForwardFn,
        counter: Counter | None = None,
        keep: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self._model, self._forward_fn, self._keep = model, forward_fn, keep
        self._counter = counter or Counter(model)

    def __call__(self, batch: Any) -> tuple[Any, list[Leaf] | None]:
        """The output with its count, and any leaves of it that the engine is to own."""
        output, count = self._counter.call(lambda: self._forward_fn(self._model, batch), batch)
        return with_count(output, count), self._hand_over(output)

    def finish(self, accelerator: _C.Accelerator) -> None:
        """After the step."""

    def _hand_over(self, output: Any) -> list[Leaf] | None:
        self._keep(output)
        return None


class _Hole:
    def __init__(self, leaf: Leaf) -> None:
        self.number = None if isinstance(leaf, Tensor) else leaf

    def filled(self, leaf: Leaf) -> Leaf:
        """The engine has only floats, so a number that has not changed keeps its type."""
        return self.number if self.number is not None and self.number == leaf else leaf


class RepeatableForward(Forward):
    """For one that measures passes, undoes them or joins their pieces. Only the output's shape
    stays here, so that a pass which the engine drops leaves nothing in memory.
    """

    def __call__(self, batch: Any) -> tuple[Any, list[Leaf] | None]:
        _surroundings.keep(self._model, self._forward_fn, batch)
        return super().__call__(batch)

    def finish(self, accelerator: _C.Accelerator) -> None:
        leaves, count = accelerator.last_leaves()
        remaining = iter(leaves)
        output = _tree.map_instances(_Hole, lambda hole: hole.filled(next(remaining)), self._shape)
        # The count of a batch that ran in pieces is their sum.
        key: Any = "count" if isinstance(output, Mapping) else 1
        given = _tree.entries(output).get(key)
        if given is not None and given != count:
            output = _tree.rebuilt(output, {key: int(count) if count.is_integer() else count})
        self._keep(output)

    def _hand_over(self, output: Any) -> list[Leaf]:
        leaves: list[Leaf] = []

        def take(leaf: Leaf) -> _Hole:
            leaves.append(leaf)
            return _Hole(leaf)

        self._shape = _tree.map_instances((Tensor, float, int), take, output)
        return leaves
