"""Experiment trackers, through their own clients. `Trainer.add_logger` takes any Logger."""

import importlib
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker import _C

_SECRET_KEY = re.compile(r"token|tkn|key|password|secret", re.IGNORECASE)
_SHORTEST_SECRET = 6


def _secrets_in(settings: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif (
            isinstance(value, str)
            and len(value) >= _SHORTEST_SECRET
            and _SECRET_KEY.search(str(key))
        ):
            yield value


class Logger:
    """Somewhere that a run's records go.

    It gets each name's steps once and in order, even across resumes. Whatever it raises becomes a
    warning, and the record is offered again later.
    """

    settings: Mapping[str, Any] = {}
    """Its client's arguments. Tokens among them are kept out of warnings."""

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Logger") or "Logger"

    def begin(self, run_id: str, run_dir: Path | None) -> dict[str, int] | None:
        """Return the last step that it holds of each name, if it can tell."""
        return None

    def log(self, step: int, values: dict[str, float]) -> None:
        """Called on a thread of the logger's own, so it may be slow."""
        raise NotImplementedError

    def end(self) -> None:
        return None

    def describe_failure(self, error: BaseException) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in (*_secrets_in(self.settings), *_secrets_in(os.environ)):
            text = text.replace(secret, "***")
        return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


def _client(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ImportError(
            f"this logger needs {package}; run `pip install 'stoker[{package}]'`"
        ) from None


class WandBLogger(Logger):
    """Weights & Biases. `settings` are arguments of `wandb.init`. Charts are by `global_step`."""

    def __init__(self, **settings: Any) -> None:
        self._wandb, self.settings = _client("wandb"), settings
        self.run: Any = None
        self.starter: Callable[[dict[str, Any]], object] = self.start

    def start(self, settings: Mapping[str, Any]) -> Any:
        self.run = self._wandb.init(**settings)
        return self.run

    def begin(self, run_id: str, run_dir: Path | None) -> None:
        if self.run is None:
            own = self.starter({"id": run_id, "resume": "allow", "dir": run_dir, **self.settings})
            self.run = self.run or own or self._wandb.run
        # W&B's own step drops values with only a warning when it does not rise.
        self.run.define_metric("*", step_metric="global_step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({**values, "global_step": step})

    def end(self) -> None:
        run, self.run = self.run, None
        run.finish()


class NeptuneLogger(Logger):
    """Neptune. `settings` are arguments of `neptune.init_run`, or `project_name` and `api_tkn`."""

    def __init__(self, **settings: Any) -> None:
        self._neptune, self.settings = _client("neptune"), settings
        self.run: Any = None
        self.starter: Callable[[dict[str, Any]], object] = self.start

    def start(self, settings: Mapping[str, Any]) -> Any:
        names = {"project_name": "project", "api_tkn": "api_token"}
        self.run = self._neptune.init_run(
            **{names.get(key, key): value for key, value in settings.items()}
        )
        return self.run

    def begin(self, run_id: str, run_dir: Path | None) -> None:
        if self.run is None:
            resumed = {} if "with_id" in self.settings else {"custom_run_id": run_id}
            own = self.starter({**resumed, **self.settings})
            self.run = self.run or own

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if math.isfinite(value):  # Neptune takes no others.
                self.run[name].append(value, step=step)
        self.run.wait(disk_only=True)

    def end(self) -> None:
        run, self.run = self.run, None
        run.stop()


class MLflowLogger(Logger):
    """MLflow. A resumed run is found by its tag `stoker.run_id`."""

    _OPTIONS = ("tracking_uri", "experiment_name", "run_name", "run_id", "tags")

    def __init__(self, **settings: Any) -> None:
        for key in settings.keys() - self._OPTIONS:
            _C.refuse_name("MLflow option", key, list(self._OPTIONS))
        self._mlflow, self.settings = _client("mlflow"), settings

    def begin(self, run_id: str, run_dir: Path | None) -> dict[str, int]:
        self.client = self._mlflow.MlflowClient(self.settings.get("tracking_uri"))
        run = self._find_run(run_id)
        self.run_id: str = run.info.run_id
        self.client.update_run(self.run_id, status="RUNNING")
        self._held = {metric.key: metric.step for metric in run.to_proto().data.metrics}
        return self._held

    def _find_run(self, run_id: str) -> Any:
        if "run_id" in self.settings:
            return self.client.get_run(self.settings["run_id"])
        name = self.settings.get("experiment_name") or os.environ.get(
            "MLFLOW_EXPERIMENT_NAME", "Default"
        )
        known = self.client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self.client.create_experiment(name)
        for run in self.client.search_runs([experiment], f"tags.`stoker.run_id` = '{run_id}'"):
            return run
        tags = {**self.settings.get("tags", {}), "stoker.run_id": run_id}
        return self.client.create_run(experiment, tags=tags, run_name=self.settings.get("run_name"))

    def log(self, step: int, values: dict[str, float]) -> None:
        allowed = {
            re.sub(r"[^\w\- /]|^/|/$|/(?=/)", "_", name)[:250]: value
            for name, value in values.items()
        }
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(name, value, now, step)
            for name, value in allowed.items()
            if step > self._held.get(name, -1)
        ]
        self.client.log_batch(self.run_id, metrics, synchronous=True)

    def end(self) -> None:
        self.client.set_terminated(self.run_id)
