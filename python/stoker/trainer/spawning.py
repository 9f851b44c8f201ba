"""A Trainer that starts a process for each of its devices."""

import os
import pickle
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stoker import _C, _model
from stoker._types import Device
from stoker.accelerator import config_or_default
from stoker.trainer.base import History, Loader, Trainer


@dataclass
class _Worker:
    """What a started process knows before it builds its Trainer."""

    device: Device
    weights: dict[str, Any]


_worker: _Worker | None = None


def _work(rank: int, job: bytes, meeting: tuple[str, int, float], folder: Path) -> None:
    global _worker
    init_method, size, timeout = meeting
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    kind, args, kwargs, weights, random, devices, arguments = pickle.loads(job)
    dist.init_process_group("gloo", init_method, timedelta(seconds=timeout), size, rank)
    _worker = _Worker(devices[rank], weights)
    trainer = kind(*args, **kwargs)
    torch.set_rng_state(random)
    if (folder / "before").exists():
        trainer.load(folder / "before")
    trainer.train_process(rank, devices, init_method, *arguments)
    trainer.save(folder / "after")
    dist.destroy_process_group()


class SpawningTrainer(Trainer):
    """What `MultiGPUAddon` gives a Trainer.

    Each process builds the Trainer again from its arguments, so set it up in its constructor.
    """

    _made_from: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> "SpawningTrainer":
        trainer = super().__new__(cls)
        trainer._made_from = (args, kwargs)
        return trainer

    def __init__(
        self,
        model: nn.Module,
        *args: Any,
        device: Sequence[Device] | Device | None = None,
        init_method: str = "tcp://localhost:12355",
        **kwargs: Any,
    ) -> None:
        devices: list[Any] = list(device) if isinstance(device, list | tuple) else [device]
        if not devices:
            raise ValueError("device is an empty list; name a device for each process")
        self.device_list, self.init_method = devices, init_method
        config = config_or_default(kwargs.pop("config", None))
        self._spawns = len(devices) > 1 and _worker is None and not _C.is_launched()
        if _worker:
            _model.load_state_dict(model, _worker.weights)
        if self._spawns:
            config = config.replace(distributed=False, mesh=None, partition_rules=None)
        own = _worker.device if _worker else devices[(_C.local_rank() or 0) % len(devices)]
        super().__init__(model, *args, device=own, config=config, **kwargs)

    def train_process(
        self,
        rank: int,
        device_list: list[Device],
        init_method: str,
        n_epoch: int | None,
        loader: Loader | None,
        valid_loader: Loader | None,
        aux_run_kwargs: dict[str, Any],
    ) -> None:
        """What each process does, once it has joined the others. `n_epoch` is None for `fit`."""
        self.train_loader, self.val_loader = loader, valid_loader
        self._train(n_epoch, aux_run_kwargs)

    def _train(self, epochs: int | None, run_kwargs: dict[str, Any]) -> History:
        if not self._spawns:
            return super()._train(epochs, run_kwargs)
        try:
            import cloudpickle
        except ImportError as error:
            raise ImportError("MultiGPUAddon needs cloudpickle: pip install cloudpickle") from error
        weights = self.accelerator.full_state_dict()
        arguments = (epochs, self.train_loader, self.val_loader, run_kwargs)
        random = torch.get_rng_state()
        job = (type(self), *self._made_from, weights, random, self.device_list, arguments)
        size = len(self.device_list)
        meeting = (self.init_method, size, self.accelerator.config.distributed_timeout)
        with tempfile.TemporaryDirectory(dir=self.accelerator.config.spill_dir) as name:
            if self.updates > 0:  # Else the processes may resume from run_dir.
                self.save(Path(name) / "before")
            torch.multiprocessing.spawn(_work, (cloudpickle.dumps(job), meeting, Path(name)), size)  # type: ignore[attr-defined, no-untyped-call]
            self.load(Path(name) / "after")
        return self.history
