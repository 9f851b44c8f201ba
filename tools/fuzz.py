"""Feeds Stoker's readers mutated files. Each must be read, or refused with a ValueError or OSError.

Checksums are mended after most mutations, so that those reach the code behind them. `make fuzz`
runs this under AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import argparse
import io
import json
import random
import re
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import stoker
from stoker import _C

SHARDED = Path(__file__).parents[1] / "tests/fixtures/sharded_v2"  # Holds 0 to 1023.
FROZEN = SHARDED.with_name("frozen_v3")
SEALED = SHARDED.with_name("history_v4")
NUMBERS = [0, 1, -1, 2, 7, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**53, 2**62, 2**63 - 1, -(2**63)]
VALUES: list[Any] = [
    None,
    True,
    "",
    "F64",
    "../x",
    0.5,
    1e300,
    [],
    {},
    [[]],
    {"$tensor": "0.bias"},
    {"$float": "nan"},
    *NUMBERS,
]


def _crc_entry(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ (byte & 1) * 0x82F63B78
    return byte


CRC_TABLE = [_crc_entry(byte) for byte in range(256)]


def crc32c(data: bytes) -> str:
    remainder = 0xFFFFFFFF
    for byte in data:
        remainder = remainder >> 8 ^ CRC_TABLE[(remainder ^ byte) & 255]
    return f"{remainder ^ 0xFFFFFFFF:08x}"


def mutate_bytes(data: bytes, chance: random.Random) -> bytes:
    changed = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = (chance.randrange(len(changed) + 1) for _ in range(2))
        width = chance.choice([1, 2, 4, 8])
        number = (chance.choice(NUMBERS) % 2**64).to_bytes(8, "little")
        piece = chance.choice([chance.randbytes(1), number[:width], changed[other : other + 9]])
        changed[at : at + chance.choice([len(piece)] * 6 + [0, 20, len(data)])] = piece
    return bytes(changed)


def mutate_json(tree: Any, chance: random.Random) -> Any:
    """Replaces, drops or swaps one value."""
    if not isinstance(tree, (dict, list)) or not tree or chance.random() < 0.05:
        return chance.choice(VALUES)
    changed = tree.copy()
    key, other = chance.choices(list(tree) if isinstance(tree, dict) else range(len(tree)), k=2)
    match chance.randrange(16):
        case 0:
            del changed[key]
        case 1:
            changed[key] = tree[other]
        case _:
            changed[key] = mutate_json(tree[key], chance)
    return changed


def as_stoker_writes(tree: Any) -> bytes:
    """On one line, where Python and Stoker spell a few floats differently."""
    return re.sub(r"\b0\.000(\d)\b", r"\1e-04", json.dumps(tree)).encode()


def write_manifest(folder: Path, manifest: dict[str, Any]) -> str:
    """Mends its checksum, and returns that."""
    entries = {key: value for key, value in manifest.items() if key != "crc32c"}
    checksum = crc32c(as_stoker_writes(entries))
    (folder / "manifest.json").write_text(json.dumps({**entries, "crc32c": checksum}))
    return checksum


class Targets:
    """A good file of each kind, and for each a function that mutates and reads it."""

    def __init__(self, folder: Path, chance: random.Random) -> None:
        self.folder, self.chance = folder, chance
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        optimizer = stoker.FusedAdamW(self.model.parameters())
        self.trainer = stoker.Trainer(
            self.model,
            optimizer,
            [torch.randn(4, 2)] * 5,
            forward_fn=lambda model, batch: model(batch).square().mean(),
            scheduler=stoker.create_cosine_schedule(optimizer, 1, 9),
            ema=stoker.EMA(self.model),
            config=stoker.AcceleratorConfig(grad_accum_steps=2, verbose=False),
            run_dir=folder / "run",
            log_every=1,
        )
        self.trainer.fit()
        self.trainer.accelerator.step(torch.randn(4, 2), lambda model, batch: model(batch).mean())
        self.trainer.save(folder / "checkpoint")
        self.manifest = json.loads((folder / "checkpoint/manifest.json").read_text())
        for name, part in self.manifest["parts"].items():  # Keeps the checksum quick to mend.
            if name == "random":
                part["state"]["host"] = None
        twin = nn.Linear(1, 1)
        self.logged = stoker.Trainer.add_on(stoker.TensorBoardAddon)(
            twin,
            torch.optim.SGD(twin.parameters()),
            [torch.ones(1)] * 2,
            loss_fn=lambda output, _: output.sum(),
            config=stoker.AcceleratorConfig(verbose=False),
            run_dir=folder / "logged",
            log_every=1,
        )
        self.logged.fit()
        self.log = (folder / "run/metrics.jsonl").read_bytes()
        weights = self.model.state_dict()
        odd = {"sparse": torch.eye(3).to_sparse(), "complex": torch.ones(2, dtype=torch.complex128)}
        _C.write_state_file(folder / "good.safetensors", {**weights, **odd})
        torch.save(
            {**weights, "view": weights["0.weight"][1:].T, "more": [1.5, "a", None]},
            folder / "good.pt",
        )
        shutil.copytree(folder / "checkpoint", folder / "mutated")
        shutil.copytree(SHARDED, folder / "sharded")
        shutil.copytree(FROZEN, folder / "frozen")
        shutil.copytree(folder / "checkpoint", folder / "sealed")
        for file in SEALED.glob("sealed*"):
            shutil.copy(file, folder / "sealed")

    def _load_weights(self, data: bytes, name: str = "weights") -> None:
        (self.folder / name).write_bytes(data)
        stoker.load_weights(self.model, self.folder / name, strict=False)

    def safetensors_bytes(self) -> None:
        self._load_weights(
            mutate_bytes((self.folder / "good.safetensors").read_bytes(), self.chance)
        )

    def safetensors_header(self) -> None:
        data = (self.folder / "good.safetensors").read_bytes()
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        if self.chance.random() < 0.5:
            header = mutate_json(header, self.chance)
        else:
            structure = json.loads(header["__metadata__"]["stoker.state.v1"])
            header["__metadata__"]["stoker.state.v1"] = json.dumps(
                mutate_json(structure, self.chance)
            )
        text = json.dumps(header).encode()
        self._load_weights(struct.pack("<Q", len(text)) + text + data[end:])

    def zip_bytes(self) -> None:
        self._load_weights(mutate_bytes((self.folder / "good.pt").read_bytes(), self.chance))

    def pickle(self) -> None:
        with (
            zipfile.ZipFile(self.folder / "good.pt") as good,
            zipfile.ZipFile(packed := io.BytesIO(), "w") as bad,
        ):
            for name in good.namelist():
                data = good.read(name)
                bad.writestr(
                    name, mutate_bytes(data, self.chance) if name.endswith(".pkl") else data
                )
        self._load_weights(packed.getvalue())

    def shard_index(self) -> None:
        index = {"weight_map": dict.fromkeys(self.model.state_dict(), "good.safetensors")}
        self._load_weights(json.dumps(mutate_json(index, self.chance)).encode(), "index.json")

    def manifest_values(self) -> None:
        parts = mutate_json(self.manifest["parts"], self.chance)
        write_manifest(self.folder / "mutated", {**self.manifest, "parts": parts})
        try:
            _C.inspect(self.folder / "mutated", True)
            self.trainer.load(self.folder / "mutated")
        except (TypeError, KeyError, AttributeError, OverflowError) as error:
            raise ValueError("refused by a Python object's own load_state_dict") from error
        self.trainer.load(self.folder / "checkpoint")

    def manifest_bytes(self) -> None:
        data = (self.folder / "checkpoint/manifest.json").read_bytes()
        (self.folder / "mutated/manifest.json").write_bytes(mutate_bytes(data, self.chance))
        _C.inspect(self.folder / "mutated", False)

    def shards_of_ranks(self) -> None:
        places = ["shards-a/rank-0", "shards-a/rank-1", "."]
        victim = self.chance.choice(places)
        checksums: list[str] = []
        for place in places:
            manifest = json.loads((SHARDED / place / "manifest.json").read_text())
            parts = {"model": manifest["parts"]["model"]}
            if place == ".":
                parts["shards"] = {"state": {"folder": "shards-a", "ranks": checksums}}
            manifest["parts"] = mutate_json(parts, self.chance) if place == victim else parts
            checksums.append(write_manifest(self.folder / "sharded" / place, manifest))
        model = nn.Embedding(1024, 1)
        stoker.load_weights(model, self.folder / "sharded")
        if model.weight.flatten().tolist() != list(range(1024)):
            raise AssertionError("shards that do not make up the tensor were read")

    def frozen_weights(self) -> None:
        manifest = json.loads((FROZEN / "manifest.json").read_text())
        stored = {"frozen": manifest["frozen"], "parts": {"model": manifest["parts"]["model"]}}
        victim = self.chance.choice([*stored])
        stored[victim] = mutate_json(stored[victim], self.chance)
        write_manifest(self.folder / "frozen", manifest | stored)
        _C.inspect(self.folder / "frozen", True)

    def sealed_history(self) -> None:
        part = json.loads((SEALED / "manifest.json").read_text())["parts"]["trainer"]
        holder, key = self.chance.choice(
            [
                (part, "sealed"),
                *((part["state"], k) for k in ("history", "early_history", "early_data")),
            ]
        )
        holder[key] = mutate_json(holder[key], self.chance)
        parts = {**self.manifest["parts"], "trainer": part}
        write_manifest(self.folder / "sealed", {**self.manifest, "version": 4, "parts": parts})
        self.trainer.load(self.folder / "sealed")
        try:
            self.trainer.save(self.folder / "sealed again")
        finally:
            self.trainer.load(self.folder / "checkpoint")

    def log_lines(self) -> None:
        line = json.dumps(mutate_json(json.loads(self.log.splitlines()[0]), self.chance)).encode()
        (self.folder / "run/metrics.jsonl").write_bytes(
            line + b"\n" + mutate_bytes(self.log, self.chance)
        )
        _C.write_report(self.folder / "run", None)

    def log_ending(self) -> None:
        """A fit looks for its place from the end of a log that is too long to be read whole."""
        early = self.log.splitlines(keepends=True)[0] * self.chance.choice([0, 30, 150])
        (self.folder / "logged/metrics.jsonl").write_bytes(
            mutate_bytes(early + self.log, self.chance)
        )
        (self.folder / "logged/metrics.jsonl.abandoned").unlink(missing_ok=True)
        self.logged.fit()

    def all(self) -> list[Callable[[], None]]:
        return [
            self.safetensors_bytes, self.safetensors_header, self.zip_bytes, self.pickle,
            self.shard_index, self.manifest_values, self.manifest_bytes, self.shards_of_ranks,
            self.frozen_weights, self.sealed_history, self.log_lines, self.log_ending,
        ]  # fmt: skip


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".* could not be put back")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        chance = random.Random()
        for target in Targets(Path(folder), chance).all():
            ends: Counter[str] = Counter()
            for case in range(arguments.cases):
                chance.seed(f"{arguments.seed} {case}")
                try:
                    target()
                    ends["read"] += 1
                except (ValueError, OSError):
                    ends["refused"] += 1
                except Exception as error:
                    raise SystemExit(f"{target.__name__}, case {case}: {error!r}") from error
            print(
                f"{target.__name__:20} {ends['read']:7} read {ends['refused']:7} refused",
                flush=True,
            )


if __name__ == "__main__":
    main()
