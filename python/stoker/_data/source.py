"""Python's side of the engine's `Batches`, whose header gives each method's contract."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from stoker import _C, _tree
from stoker._data.digest import digest_of

_BATCHES_SAMPLED = 16


@dataclass(frozen=True)
class AsGiven:
    """The settings of a loader that no Accelerator has, which change nothing about it."""

    pins: bool
    turbo = keeps_own_workers = True
    chooses_workers = is_read_alike = is_probe = False
    rank, ranks = 0, 1
    prefetch_factor = _C.AcceleratorConfig().prefetch_factor

    def workers(self, asked: int) -> int:
        return asked


Settings = _C.DataSettings | AsGiven


class Source(Protocol):
    """What the fronts ask of a loader, beside handing it to the engine."""

    native: _C.Batches

    def size(self) -> int | None: ...

    def is_one_ranks(self) -> bool:
        """Whether it says itself that it has only this rank's samples."""


class PythonSource(ABC):
    def __init__(self) -> None:
        self.native = _C.Batches(self)

    def advance(self) -> tuple[list[Any], bool]:
        """A list of the next batch, or an empty one, and whether it seems to be the last."""
        try:
            batch = self.next()
        except StopIteration:
            return [], True
        return [batch], self.is_on_last()

    def configure(self, settings: Settings) -> None:
        self.settings = settings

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
        """Asked only once the epoch has seemed to be over."""
        return True

    def may_hide_state(self, first: int) -> bool:
        return False

    def digest(self, batch: Any) -> str:
        return f"{digest_of(batch):08x}"

    def workers(self) -> int | None:
        return None

    def release_workers(self) -> None:
        return None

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
