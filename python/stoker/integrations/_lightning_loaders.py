"""Stands in for the loaders of one of Lightning's loops, where only that loop sees it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils._pytree import tree_unflatten

from stoker._data.epochs import listens
from stoker._data.reader import Reader, StandIn
from stoker.integrations import _resuming


class Loaders:
    def __init__(self, loop: Any, reload_epoch: str) -> None:
        """`reload_epoch` names the attribute in which the loop notes when it made its loaders."""
        self._loop, self._trainer, self._reload_epoch = loop, loop.trainer, reload_epoch
        self._setup_data = loop.setup_data
        self._readers: list[Reader] = []
        self._open: Callable[[Reader], Iterator[Any]] = Reader.begin
        self._made_from: dict[str, Any] | None = None

    def setup_data(self) -> None:
        """In place of the loop's."""
        loop, trainer = self._loop, self._trainer
        before = (loop._combined_loader, getattr(loop, self._reload_epoch))
        random = _resuming.random_state(trainer.strategy.root_device)
        self._setup_data()
        if (loop._combined_loader, getattr(loop, self._reload_epoch)) != before:
            self._made_from = {"epoch": trainer.current_epoch, "random": random}
        self.stand_in()

    def stand_in(self) -> None:
        """`trainer.train_dataloader` and its like still give the loaders themselves."""
        if (combined := self._loop._combined_loader) is None:
            return
        self.step_aside()
        known = {id(reader.loader): reader for reader in self._readers}
        self._readers = [
            known.pop(id(each)) if id(each) in known else Reader(each)
            for each in combined.flattened
        ]
        combined._flattened = [
            StandIn(reader.loader, partial(self._iterate, reader)) for reader in self._readers
        ]

    def step_aside(self) -> None:
        if (combined := self._loop._combined_loader) is not None:
            combined.flattened = [
                each.stands_for if isinstance(each, StandIn) else each
                for each in combined.flattened
            ]

    def _iterate(self, reader: Reader) -> Iterator[Any]:
        return self._open(reader)

    def release_workers(self) -> None:
        for reader in self._readers:
            reader.release_workers()

    def close(self) -> None:
        self.release_workers()
        self.step_aside()
        self._readers = []

    def set_epoch(self, epoch: int) -> None:
        """On the samplers, as Lightning does at the start of an epoch."""
        for reader in self._readers:
            batches = getattr(reader.loader, "batch_sampler", None)
            samplers: list[Any] = [
                getattr(each, "sampler", None) for each in (reader.loader, batches)
            ]
            for sampler in filter(listens, samplers):
                sampler.set_epoch(epoch)

    def signature(self) -> str:
        return ", and ".join(reader.signature() for reader in self._readers)

    def state_dict(self) -> dict[str, Any]:
        return {
            "made_from": self._made_from,
            "reload_epoch": getattr(self._loop, self._reload_epoch),
            "signature": self.signature(),
            "readers": [reader.state_dict() for reader in self._readers],
        }

    def make_again(self, state: dict[str, Any]) -> None:
        """Asks for the loaders as the saved run did, and reads nothing yet."""
        if (made_from := state["made_from"]) is None:
            return
        epochs = self._trainer.fit_loop.epoch_progress.current
        present, epochs.completed = epochs.completed, made_from["epoch"]
        _resuming.set_random_state(self._trainer.strategy.root_device, made_from["random"])
        with _resuming.overridden(self, _open=lambda _: iter(())):
            self.setup_data()
        epochs.completed = present
        setattr(self._loop, self._reload_epoch, state["reload_epoch"])

    def restore(self, state: dict[str, Any], *, goes_on: bool) -> None:
        for reader, saved in zip(self._readers, state["readers"], strict=False):
            reader.restore(saved, goes_on=goes_on)

    def fetchers_state(self) -> dict[str, Any]:
        fetcher, iterator = self._loop._data_fetcher, self._loop._combined_loader._iterator
        return {
            "ahead": len(getattr(fetcher, "batches", ())),  # One, if a loader has no length.
            "fetcher": {"fetched": fetcher.fetched, "done": fetcher.done},
            "iterator": {k: v for k, v in vars(iterator).items() if k in ("_idx", "_consumed")},
        }

    def go_on(self, state: dict[str, Any]) -> Any:
        """After `restore`, from a `fetchers_state`. Gives the batch that was last trained on."""
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        ahead = {reader: 0 if reader.is_over else state["ahead"] for reader in self._readers}
        used = [reader.latest[: len(reader.latest) - ahead[reader]] for reader in self._readers]
        with _resuming.overridden(self, _open=lambda reader: reader.go_on(ahead[reader])):
            iter(fetcher)
        vars(fetcher).update(state["fetcher"])
        vars(combined._iterator).update(state["iterator"])
        return tree_unflatten([each[-1] if each else None for each in used], combined._spec)
