"""The add-ons that come with Stoker: `Trainer.add_on(StateManagerAddon, TensorBoardAddon)`."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from stoker import _C
from stoker._types import StrPath
from stoker.accelerator import config_or_default
from stoker.loggers import MLflowLogger, NeptuneLogger, WandBLogger
from stoker.trainer.base import AddOnBase, Trainer
from stoker.trainer.spawning import SpawningTrainer

__all__ = [
    "AddOnBase",
    "MLflowLoggerAddon",
    "MultiGPUAddon",
    "NeptuneLoggerAddon",
    "PrecisionMixerAddon",
    "StateManagerAddon",
    "TensorBoardAddon",
    "WandBLoggerAddon",
]


class _Mixing(AddOnBase):
    """An add-on that puts its `Mixin` in front of the class."""

    Mixin: ClassVar[type[Trainer]]

    @classmethod
    def apply(cls, base_cls: type[Trainer]) -> type[Trainer]:
        if issubclass(base_cls, cls.Mixin):
            return base_cls
        return type(base_cls.__name__, (cls.Mixin, base_cls), {})


class PrecisionMixerAddon(_Mixing):
    """Add the keyword `precision`, which sets the config's `dtype`.

    It is a type's name, a policy, or a list in order of preference. The default is `"auto"`.
    """

    class Mixin(Trainer):
        """What the add-on gives a Trainer."""

        def __init__(self, *args: Any, precision: Any = "auto", **kwargs: Any) -> None:
            config = config_or_default(kwargs.pop("config", None))
            wanted = config.replace(dtype=precision)
            if config.dtype not in (None, "auto") and wanted.dtype == "auto":
                wanted = config
            if config.dtype not in (None, "auto", wanted.dtype):
                raise ValueError(
                    f"precision={precision!r}, but config has dtype={config.dtype!r}; give only one"
                )
            super().__init__(*args, config=wanted, **kwargs)


class MultiGPUAddon(_Mixing):
    """Train data parallel without torchrun: `run` and `fit` start a process for each device.

    `device` may be a list, and `init_method` is where the processes rendezvous. It needs
    `cloudpickle`, and the script needs an `if __name__ == "__main__":`.
    """

    Mixin = SpawningTrainer


def _saved(stateful: Any) -> bytes:
    """A .ckpt file holds what the object's own `load_state_dict` takes."""
    torch.save(stateful.state_dict(), written := io.BytesIO())
    return written.getvalue()


class StateManagerAddon(_Mixing):
    """Save a checkpoint and the weights whenever the monitored value improves.

    They go to the directory `save_path`. `save_format` is `"ckpt"`, which `torch.load` opens, or
    `"safetensor"`.
    """

    class Mixin(Trainer):
        """What the add-on gives a Trainer."""

        def __init__(
            self,
            *args: Any,
            save_path: StrPath = "checkpoints",
            save_format: str = "ckpt",
            **kwargs: Any,
        ) -> None:
            self._state_manager = _C.StateManager(save_path, save_format)
            super().__init__(*args, **kwargs)
            self._state_manager.attach(self._native)

        def save_state(self) -> None:
            """Save a whole checkpoint, as `state` in `save_path`."""
            self._state_manager.save_state(self._native)

        def load_state(self) -> None:
            """Restore that checkpoint."""
            self._state_manager.load_state(self._native)

        def save_model(self, filename: StrPath = "model") -> Path:
            """Save the weights, and return the path. A name with no format gets `save_format`."""
            return self._state_manager.save_model(self._native, str(filename))

        def save_optimizer(self) -> Path:
            """Save the optimizer's state, and return the file's path."""
            return self._state_manager.save_optimizer(self._native, lambda: _saved(self.optimizer))

        def save_scheduler(self) -> Path:
            """Save the scheduler's state, and return the file's path."""
            return self._state_manager.save_scheduler(self._native, lambda: _saved(self.scheduler))


class TensorBoardAddon(_Mixing):
    """Log to TensorBoard, which needs no package. `log_dir` defaults to a folder in `run_dir`."""

    class Mixin(Trainer):
        """What the add-on gives a Trainer."""

        def __init__(self, *args: Any, log_dir: StrPath | None = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._native.add_logger(_C.tensorboard_logger(log_dir))


class _Tracked(Trainer):
    """Takes `web_logger` once, for all the add-ons that have an entry in it."""

    tracker: ClassVar[str]

    def __init__(
        self, *args: Any, web_logger: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if web_logger is not None and not isinstance(web_logger, Mapping):
            raise TypeError(
                f"web_logger must be a dict by tracker, but got a {type(web_logger).__name__}"
            )
        added = [vars(base)["tracker"] for base in type(self).__mro__ if "tracker" in vars(base)]
        self._tracker_settings: dict[str, Mapping[str, Any]] = {name: {} for name in added}
        for name, settings in (web_logger or {}).items():
            if name.lower() not in added:
                raise ValueError(
                    f"web_logger has {name!r}, but the add-ons are for {added}; add its add-on"
                )
            self._tracker_settings[name.lower()] = settings or {}
        super().__init__(*args, **kwargs)


class WandBLoggerAddon(_Mixing):
    """Log to Weights & Biases, with `web_logger={"wandb": {arguments of wandb.init}}`."""

    class Mixin(_Tracked):
        """What the add-on gives a Trainer."""

        tracker = "wandb"

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.wandb_logger = WandBLogger(**self._tracker_settings["wandb"])
            self.wandb_logger.starter = self.init_wandb
            self.add_logger(self.wandb_logger)

        def init_wandb(self, params: Mapping[str, Any]) -> Any:
            """Start W&B's run, and return it. `fit` calls this, unless you have."""
            return self.wandb_logger.start(params)


class NeptuneLoggerAddon(_Mixing):
    """Log to Neptune, with `web_logger={"neptune": {"project_name": ..., "api_tkn": ...}}`."""

    class Mixin(_Tracked):
        """What the add-on gives a Trainer."""

        tracker = "neptune"

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.neptune_logger = NeptuneLogger(**self._tracker_settings["neptune"])
            self.neptune_logger.starter = self.init_neptune
            self.add_logger(self.neptune_logger)

        def init_neptune(self, params: Mapping[str, Any]) -> Any:
            """Start Neptune's run, and return it. `fit` calls this, unless you have."""
            return self.neptune_logger.start(params)


class MLflowLoggerAddon(_Mixing):
    """Log to MLflow, with `web_logger={"mlflow": {arguments of MLflowLogger}}`."""

    class Mixin(_Tracked):
        """What the add-on gives a Trainer."""

        tracker = "mlflow"

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.mlflow_logger = MLflowLogger(**self._tracker_settings["mlflow"])
            self.add_logger(self.mlflow_logger)
