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
            "settings": {"x_disable_meta": True, "x_disable_stats": True},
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
    assert run.info.status == "FINISHED"
    for name in run.data.metrics:
        yield from (
            (name, m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)
        )


if __name__ == "__main__":
    keep_to_loopback()
    if sys.argv[1] == "crash":
        crash_at(trainer(), 14)
    else:
        trainer().fit()
        stored = {
            "wandb": [*from_wandb()],
            "neptune": [*from_neptune()],
            "mlflow": [*from_mlflow()],
        }
        Path("stored.json").write_text(json.dumps(stored))
