"""What the tests of data, checkpoints and the Trainer share."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from support import BUILD, classify, small_mlp
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import stoker

PEER = BUILD / "tests/cpp/peer"


def seed_everything(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def samples(count=37):
    generator = torch.Generator().manual_seed(7)
    inputs = torch.randn(count, 12, generator=generator)
    return TensorDataset(inputs, inputs[:, :5].argmax(1))


class Augmented(Dataset):
    """Draws from every global generator, and from one of its own."""

    def __init__(self, count=37):
        self.samples, self.own = samples(count), np.random.default_rng(3)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, label = self.samples[index]
        noise = random.random() + np.random.rand() + self.own.random()
        return inputs + 0.1 * (torch.randn(12) + noise), label


def quiet(**options):
    return stoker.AcceleratorConfig(dtype="fp32", verbose=False, num_workers=0).replace(**options)


def make_trainer(cls=stoker.Trainer, *, lr=1e-2, schedule=None, averaged=False, seed=0, **options):
    """A seeded model with dropout, on five shuffled batches an epoch."""
    seed_everything(seed)
    model = options.pop("model", None) or small_mlp(dropout=0.2)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    defaults = {
        "train_loader": DataLoader(samples(), 8, shuffle=True),
        "val_loader": DataLoader(samples(11), 4),
        "forward_fn": classify,
        "scheduler": schedule(optimizer) if schedule else None,
        "ema": stoker.EMA(model, 0.9) if averaged else None,
        "config": quiet(),
        "device": "cpu",
    }
    return cls(model, optimizer, **defaults | options)


class Crash(Exception):
    pass


def crash_at(trainer, update):
    """Ends `fit` with no chance to save, as a kill would."""

    def logging(_):
        if trainer.updates == update:
            raise Crash

    trainer.logging = logging
    try:
        trainer.fit()
    except Crash:
        return
    raise AssertionError(f"the run never reached update {update}")


def records(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def curve(run_dir, name):
    return [(record["step"], record[name]) for record in records(run_dir) if name in record]


def checkpoint_names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def flip_byte(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


class PeerModel(nn.Module):
    """The twin of the model in tests/cpp/peer, with its layers in another order."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(12, 33), nn.BatchNorm1d(33), nn.Linear(33, 5)

    def forward(self, x):
        return self.second(F.dropout(self.norm(self.first(x)).relu(), 0.2, self.training))


def one_sample(value=0):
    return DataLoader(TensorDataset(torch.full((1,), float(value))))


def countdown(run_dir, cls=stoker.Trainer, **options):
    """One weight, which is the loss and falls by 1 in each epoch of one batch.

    Only the first epoch counts as a best, since each best is saved.
    """
    model = nn.ParameterList([torch.zeros(())])
    return cls(
        model,
        torch.optim.SGD(model.parameters(), 1),
        one_sample(),
        forward_fn=lambda model, _: model[0] + 0,
        min_delta=1e9,
        run_dir=run_dir,
        config=quiet(),
        device="cpu",
        **options,
    )
