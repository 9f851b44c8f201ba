"""Experiment trackers, through their own clients. `Trainer.add_logger` takes any Logger."""

import importlib
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from stoker import _C, _secrets

__all__ = ["Logger", "MLflowLogger", "NeptuneLogger", "WandBLogger"]

Status = Literal["finished", "failed", "killed"]


class Logger:
    """The base class of loggers, which `Trainer.add_logger` takes. Override `log`.

    A logger gets each metric's steps once and in order, even across resumes. Whatever it raises
    becomes a warning, and the record is offered again later.
    """

    settings: Mapping[str, Any] = {}
    """Its client's arguments. Tokens among them are kept out of warnings."""

    status: Status = "finished"
    """For `end`: how the run has ended. One that a signal has stopped is killed."""

    @property
    def name(self) -> str:
        """What warnings call it. By default, from the name of its class."""
        return type(self).__name__.removesuffix("Logger") or "Logger"

    def begin(self, run_id: str, run_dir: Path | None) -> dict[str, int] | None:
        """Called before the first record. `run_id` is the same each time that a run resumes.

        Return the last step that it already holds of each metric, or None if it cannot tell.
        """
        return None

    def log(self, step: int, values: dict[str, float]) -> None:
        """Take one record. It is called on a thread of the logger's own, so it may be slow."""
        raise NotImplementedError

    def end(self) -> None:
        """Called when `fit` ends. `status` says how."""

    def end_as(self, status: Status) -> None:
        """Set `status`, and call `end`."""
        self.status = status
        self.end()

    def describe_failure(self, error: BaseException) -> str:
        """The text of a warning about `error`, without any token that is in `settings`."""
        return _secrets.left_out_of(f"{type(error).__name__}: {error}", self.settings)


def _client(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ImportError(
            f"this logger needs {package}; run `pip install 'stoker[{package}]'`"
        ) from None


class _RunLogger(Logger):
    """For a client that gives an object for its run. A run that it has not started is left open."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.run: Any = None
        self.starter: Callable[[dict[str, Any]], object] = self.start
        self._started: Any = None
        self._started_with: Mapping[str, Any] = {}

    def start(self, settings: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _release_run(self) -> Any:
        """The run, if it is this logger's to end."""
        run, started, self._started = self.run, self._started, None
        if run is not started:
            return None
        self.run = None
        return run

    def describe_failure(self, error: BaseException) -> str:
        return _secrets.left_out_of(super().describe_failure(error), self._started_with)


class WandBLogger(_RunLogger):
    """Log to Weights & Biases. `settings` are arguments of `wandb.init`.

    Charts are by `global_step`.
    """

    _NAMING = ("id", "name", "project", "entity", "group")
    _EXIT_CODES: Mapping[Status, int] = {"finished": 0, "failed": 1, "killed": 255}

    def __init__(self, **settings: Any) -> None:
        self._wandb = _client("wandb")
        super().__init__(settings)
        self._active: Any = None
        self._default_id: str | None = None
        self._charted: set[str] = set()

    def _matches(self, run: Any, settings: Mapping[str, Any]) -> bool:
        named = (key for key in self._NAMING if settings.get(key) not in (None, self._default_id))
        is_same = all(settings[key] == getattr(run, key) for key in named)
        return is_same and not settings.get("reinit")

    def start(self, settings: Mapping[str, Any]) -> Any:
        """Start W&B's run, or take the script's active one if it fits the settings. Returns it."""
        self._started_with, active = settings, self._wandb.run
        if active is not None and self._matches(active, settings):
            if settings.get("config"):
                active.config.update(settings["config"])
            self.run = self._active = active
        else:
            beside: dict[str, Any] = {} if active is None else {"reinit": "create_new"}
            self.run = self._started = self._wandb.init(**beside | dict(settings))
        return self.run

    def begin(self, run_id: str, run_dir: Path | None) -> None:
        if self.run is None:
            active, self._default_id = self._wandb.run, run_id
            own = self.starter({"id": run_id, "resume": "allow", "dir": run_dir, **self.settings})
            self.run = self.run or own or self._wandb.run
            if self.run is active:
                self._active = active
            else:
                self._started = self.run
        self._charted.clear()

    def log(self, step: int, values: dict[str, float]) -> None:
        # W&B's own step drops values with only a warning when it does not rise.
        for name in values.keys() - self._charted:
            self.run.define_metric(name.replace("*", "_"), step_metric="global_step")
            self._charted.add(name)
        self.run.log({**values, "global_step": step})

    def end(self) -> None:
        if run := self._release_run():
            run.finish(exit_code=self._EXIT_CODES[self.status])
        elif self.run is self._active:  # Another may be active by the next fit.
            self.run = self._active = None


class NeptuneLogger(_RunLogger):
    """Log to Neptune.

    `settings` are arguments of `neptune.init_run`, or `project_name` and `api_tkn`.
    """

    def __init__(self, **settings: Any) -> None:
        self._neptune = _client("neptune")
        super().__init__(settings)

    def start(self, settings: Mapping[str, Any]) -> Any:
        """Start Neptune's run, and return it."""
        names = {"project_name": "project", "api_tkn": "api_token"}
        self._started_with = settings
        self.run = self._started = self._neptune.init_run(
            **{names.get(key, key): value for key, value in settings.items()}
        )
        return self.run

    def begin(self, run_id: str, run_dir: Path | None) -> None:
        if self.run is None:
            resumed = {} if "with_id" in self.settings else {"custom_run_id": run_id}
            own = self.starter({**resumed, **self.settings})
            self.run = self._started = own if self.run is None else self.run

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if math.isfinite(value):  # Neptune takes no others.
                self.run[name].append(value, step=step)
        self.run.wait(disk_only=True)

    def end(self) -> None:
        if (run := self._release_run()) is not None:
            run["sys/failed"] = self.status == "failed"
            run.stop()


class MLflowLogger(Logger):
    """Log to MLflow. A resumed run is found by its tag `stoker.run_id`.

    `settings` are `tracking_uri`, `experiment_name`, `run_name`, `run_id` and `tags`.
    """

    _OPTIONS = ("tracking_uri", "experiment_name", "run_name", "run_id", "tags")
    _TAG = "stoker.run_id"

    def __init__(self, **settings: Any) -> None:
        for key in settings.keys() - self._OPTIONS:
            _C.refuse_name("MLflow option", key, list(self._OPTIONS))
        self._mlflow, self.settings = _client("mlflow"), settings
        self._keys: dict[str, str] = {}

    def begin(self, run_id: str, run_dir: Path | None) -> dict[str, int]:
        self.client = self._mlflow.MlflowClient(self.settings.get("tracking_uri"))
        tags = {**self.settings.get("tags", {}), self._TAG: run_id}
        active = self._active_run()
        run = active or self._find_run(tags)
        self.run_id: str = run.info.run_id
        self._is_users = active is not None
        self._held = {metric.key: metric.step for metric in run.to_proto().data.metrics}
        if active is None:
            self.client.update_run(self.run_id, status="RUNNING")
        elif run.data.tags.get(self._TAG) != run_id:
            self._held = {}  # What it has is of some other training.
            for key, value in tags.items():
                self.client.set_tag(self.run_id, key, value)
        # By the log's names too, or each later fit would offer the whole log again.
        held = self._held
        return held | {name: held[key] for name, key in self._keys.items() if key in held}

    def _has_scripts_store(self) -> bool:
        return self.settings.get("tracking_uri") in (None, self._mlflow.get_tracking_uri())

    def _active_run(self) -> Any:
        """The script's own, unless the settings name another."""
        active = self._mlflow.active_run()
        if active is None or not self._has_scripts_store():
            return None
        run = self.client.get_run(active.info.run_id)
        names = {
            "run_id": run.info.run_id,
            "run_name": run.info.run_name,
            "experiment_name": self.client.get_experiment(run.info.experiment_id).name,
        }
        matches = all(self.settings.get(key) in (None, name) for key, name in names.items())
        return run if matches else None

    def _experiment(self) -> str:
        name = self.settings.get("experiment_name")
        if not name and self._has_scripts_store():
            # What `start_run` would take, which MLflow has no public way to ask.
            chosen: str = self._mlflow.tracking.fluent._get_experiment_id()
            return chosen
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        known = self.client.get_experiment_by_name(name)
        return str(known.experiment_id if known else self.client.create_experiment(name))

    def _find_run(self, tags: dict[str, Any]) -> Any:
        if "run_id" in self.settings:
            return self.client.get_run(self.settings["run_id"])
        experiment = self._experiment()
        for run in self.client.search_runs(
            [experiment], f"tags.`{self._TAG}` = '{tags[self._TAG]}'"
        ):
            return run
        return self.client.create_run(experiment, tags=tags, run_name=self.settings.get("run_name"))

    def log(self, step: int, values: dict[str, float]) -> None:
        for name in values.keys() - self._keys.keys():
            self._keys[name] = re.sub(r"[^\w\- /]|^/|/$|/(?=/)", "_", name)[:250]
        allowed = {self._keys[name]: value for name, value in values.items()}
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(name, value, now, step)
            for name, value in allowed.items()
            if step > self._held.get(name, -1)
        ]
        self.client.log_batch(self.run_id, metrics, synchronous=True)

    def end(self) -> None:
        if not self._is_users:
            self.client.set_terminated(self.run_id, self.status.upper())
