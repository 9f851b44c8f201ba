"""Calls `set_epoch` on what has it."""

from collections.abc import Mapping
from typing import Any


def listens(value: object) -> bool:
    return callable(getattr(value, "set_epoch", None))


class Epochs:
    """A script that calls `set_epoch` itself keeps its own count, such as one that begins at 1."""

    def __init__(self, candidates: list[Any]) -> None:
        self._listeners = list({id(each): each for each in candidates if listens(each)}.values())
        self._offsets: dict[int, int] = {}
        self._latest = -1
        self.note_own_changes()

    def _present(self) -> list[Any]:
        return [getattr(listener, "epoch", None) for listener in self._listeners]

    def note_own_changes(self) -> None:
        """After a read, since a sampler may count its epochs by itself."""
        self._left = self._present()

    def _set_by_script(self) -> dict[int, int]:
        pairs = enumerate(zip(self._present(), self._left, strict=True))
        return {place: now for place, (now, left) in pairs if type(now) is int and now != left}

    def told(self, listener: object, epoch: int) -> int:
        offsets = (at for place, at in self._offsets.items() if self._listeners[place] is listener)
        return epoch + next(offsets, 0)

    def tell(self, epoch: int) -> None:
        """A negative epoch is not training's."""
        if epoch < 0:
            return
        self._latest = epoch
        self._offsets |= {place: now - epoch for place, now in self._set_by_script().items()}
        for place, listener in enumerate(self._listeners):
            listener.set_epoch(epoch + self._offsets.get(place, 0))
        self.note_own_changes()

    def tell_again(self) -> None:
        """The latest epoch, unless the script has set another since."""
        if not self._set_by_script():
            self.tell(self._latest)

    def state_dict(self) -> dict[str, Any]:
        return {
            "offsets": dict(self._offsets),
            "next": self._set_by_script(),
            "latest": self._latest,
        }

    def load_state_dict(self, state: Mapping[str, Any], *, is_new_epoch: bool) -> None:
        self._latest = state.get("latest", -1)
        for place, listener in enumerate(self._listeners):
            if place in state["offsets"]:
                self._offsets.setdefault(place, state["offsets"][place])
            if is_new_epoch and place in state["next"] and place not in self._set_by_script():
                listener.set_epoch(state["next"][place])
