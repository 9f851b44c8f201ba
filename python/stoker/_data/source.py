"""Python's side of the engine's `Batches`, whose header gives each method's contract."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from torch import Tensor

from stoker import _C, _tree
from stoker._data.digest import digest_of

_BATCHES_SAMPLED = 16


class Source(Protocol):
    """The engine gets each batch as a list of tensors, and its source knows their structure."""

    native: _C.Batches

    def as_given(self, leaves: list[Tensor]) -> Any:
        """The latest batch, whose tensors these are."""

    def rebuilt(self, leaves: list[Tensor]) -> Any:
        """The latest batch, with these in place of its tensors."""

    def size(self) -> int | None: ...

    def is_one_ranks(self) -> bool:
        """Whether it says itself that it has only this rank's samples."""


class PythonSource(ABC):
    def __init__(self) -> None:
        self.native = _C.Batches(self)
        self._batch: Any = None

    def as_given(self, leaves: list[Tensor]) -> Any:
        return self._batch

    def rebuilt(self, leaves: list[Tensor]) -> Any:
        return _tree.with_tensors(self._batch, leaves)

    def advance(self) -> tuple[list[Tensor] | None, bool]:
        """The next batch's tensors, or None, and whether it seems to be the last."""
        self._batch = None
        try:
            self._batch = self.next()
        except StopIteration:
            return None, True
        # Training takes the batch as given, and `step` finds its tensors.
        return [] if self._is_training else _tree.tensors_of(self._batch), self.is_on_last()

    def configure(self, settings: _C.DataSettings) -> None:
        self.settings = settings

    def start(self, epoch: int, first: int) -> None:
        self._is_training = epoch >= 0
        self.open(epoch, first)

    @abstractmethod
    def open(self, epoch: int, first: int) -> None: ...

    @abstractmethod
    def next(self) -> Any: ...

    @abstractmethod
    def size(self) -> int | None: ...

    @abstractmethod
    def signature(self) -> str: ...

    def fingerprint(self) -> str:
        return self.signature()

    def batch_size(self) -> int | None:
        return None

    def skips_for_ranks(self) -> bool:
        return False

    def is_one_ranks(self) -> bool:
        return False

    def is_on_last(self) -> bool:
        return False

    def is_exhausted(self) -> bool:
        """Asked only once the pass has seemed to be over."""
        return True

    def may_hide_state(self, first: int) -> bool:
        return False

    def digest(self) -> str:
        return f"{digest_of(self._batch):08x}"

    def workers(self) -> int | None:
        return None

    def rest(self) -> None:
        self._batch = None

    def method(self) -> str:
        return "used as given"

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        return None

    def generators(self) -> Any:
        return None

    def set_generators(self, states: Any) -> None:
        return None


class Listed(PythonSource):
    """Batches that are ready."""

    def __init__(self, batches: Any) -> None:
        super().__init__()
        self._batches, self._next = batches, 0

    def open(self, epoch: int, first: int) -> None:
        self._next = first

    def next(self) -> Any:
        if self._next >= len(self._batches):
            raise StopIteration
        self._next += 1
        return self._batches[self._next - 1]

    def is_on_last(self) -> bool:
        return self._next >= len(self._batches)

    def size(self) -> int:
        return len(self._batches)

    def signature(self) -> str:
        return f"a list of {len(self._batches)} batches"

    def fingerprint(self) -> str:
        """As the engine's for its own lists, so that the languages can share a run."""
        spread = list(self._batches[:: len(self._batches) // _BATCHES_SAMPLED + 1])
        digests = [_C.digest_of(tensor) for tensor in _tree.tensors_of(spread)]
        return self.signature() + ("".join(digests) or str(digest_of(spread)))
