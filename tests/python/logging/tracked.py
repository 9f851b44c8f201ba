"""Trains with the real clients of W&B, Neptune and MLflow, and prints what each has stored.

Run it in a network namespace of its own, from an empty folder: `tracked.py crash|finish`.
"""

import fcntl
import json
import os
import socket
import struct
import sys
from pathlib import Path

from runs import crash_at, make_trainer

import stoker

SET_INTERFACE_FLAGS, UP = 0x8914, 1
TOKEN = "a-token-that-must-not-be-stored"
DATABASE = f"sqlite:///{Path.cwd()}/mlflow.db"
QUIET_WANDB = {"x_disable_meta": True, "x_disable_stats": True}


def keep_to_loopback():
    assert [
        name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl", "ip6"))
    ] == ["lo"]
    with socket.socket() as probe:  # W&B's client may talk to its own service over loopback.
        fcntl.ioctl(probe, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.environ.update(
        WANDB_ERROR_REPORTING="false",
        WANDB_SILENT="true",
        WANDB_CONFIG_DIR=".",
        WANDB_CACHE_DIR=".",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="true",
    )


def trainer():
    cls = stoker.Trainer.add_on(
        stoker.WandBLoggerAddon, stoker.NeptuneLoggerAddon, stoker.MLflowLoggerAddon
    )
    quiet = {f"capture_{what}": False for what in ("stdout", "stderr", "hardware_metrics")}
    web_logger = {
        "wandb": {
            "project": "test",
            "mode": "offline",
            "settings": QUIET_WANDB,
        },
        "neptune": {
            "project_name": "a/b",
            "api_tkn": TOKEN,
            "mode": "offline",
            "git_ref": False,
            "source_files": [],
            **quiet,
        },
        "mlflow": {"tracking_uri": DATABASE, "experiment_name": "test"},
    }
    return make_trainer(cls, web_logger=web_logger, run_dir="run", epochs=4, log_every=2)


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, of fragments with 7-byte headers."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield record
            record = b""


def from_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1, "the resumed run has another id"
    for path in files:
        for record in map(Record.FromString, wandb_records(path)):
            values = {
                item.key or item.nested_key[0]: json.loads(item.value_json)
                for item in record.history.item
            }
            yield from ((name, values["global_step"], value) for name, value in values.items())


def from_neptune():
    for path in sorted(Path(".neptune/offline").glob("*/data-*.log"), key=os.path.getmtime):
        for line in path.read_text().splitlines():
            operation = json.loads(line)["obj"]
            if operation["type"] == "LogFloats":
                yield from (
                    (operation["path"][0], v["step"], v["value"]) for v in operation["values"]
                )


def from_mlflow():
    from mlflow import MlflowClient

    client = MlflowClient(DATABASE)
    (run,) = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    for name in run.data.metrics:
        yield from (
            (name, m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)
        )


def statuses():
    """How the latest session ended, for W&B, Neptune and MLflow."""
    from mlflow import MlflowClient
    from wandb.proto.wandb_internal_pb2 import Record

    latest = max(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = map(Record.FromString, wandb_records(latest))
    (code,) = (record.exit.exit_code for record in records if record.HasField("exit"))
    latest = max(Path(".neptune/offline").glob("*/data-*.log"), key=os.path.getmtime)
    operations = [json.loads(line)["obj"] for line in latest.read_text().splitlines()]
    failed = [each["value"] for each in operations if each["path"] == ["sys", "failed"]]
    client = MlflowClient(DATABASE)
    (run,) = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    return code, failed[-1], run.info.status


def check_the_scripts_own_choices():
    import mlflow
    import wandb

    cls = stoker.Trainer.add_on(stoker.WandBLoggerAddon, stoker.MLflowLoggerAddon)
    mlflow.set_tracking_uri(DATABASE)
    chosen = mlflow.set_experiment("chosen").experiment_id
    with wandb.init(mode="offline", settings=QUIET_WANDB) as own:
        (first := make_trainer(cls)).fit()
        assert mlflow.get_run(first.mlflow_logger.run_id).info.experiment_id == chosen
        with mlflow.start_run() as active:
            for _ in range(2):
                make_trainer(cls).fit()
            run_id = active.info.run_id
            assert mlflow.get_run(run_id).info.status == "RUNNING"
            assert len(mlflow.MlflowClient().get_metric_history(run_id, "val_loss")) == 2
        assert wandb.run is own
        own.log({"afterwards": 1})
    (path,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert any(b"val_loss" in record for record in wandb_records(path))


def check_a_name_that_mlflow_refuses():
    from stoker.loggers import MLflowLogger

    for step in (1, 2):  # The second logger is as after a resume, and is offered both steps.
        logger = MLflowLogger(tracking_uri=DATABASE, experiment_name="renamed")
        logger.begin("one-run", None)
        for offered in range(1, step + 1):
            logger.log(offered, {"top@5": offered / 4})
        logger.end()
    assert logger.begin("one-run", None)["top@5"] == 2
    history = logger.client.get_metric_history(logger.run_id, "top_5")
    assert [(each.step, each.value) for each in history] == [(1, 0.25), (2, 0.5)]


if __name__ == "__main__":
    keep_to_loopback()
    if sys.argv[1] == "crash":
        crash_at(trainer(), 14)
        assert statuses() == (1, True, "FAILED")
    else:
        trainer().fit()
        assert statuses() == (0, False, "FINISHED")
        check_the_scripts_own_choices()
        check_a_name_that_mlflow_refuses()
        stored = {
            "wandb": [*from_wandb()],
            "neptune": [*from_neptune()],
            "mlflow": [*from_mlflow()],
        }
        Path("stored.json").write_text(json.dumps(stored))
