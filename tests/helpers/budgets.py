"""Models and measurements for the tests of memory budgets."""

import gc
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, classify
from torch import nn

import stoker

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.attention = nn.MultiheadAttention(width, 4, dropout=dropout, batch_first=True)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y, need_weights=False)[0]
        return x + self.drop(self.down(F.gelu(self.up(x))))


class Tower(nn.Module):
    """Tied ends, a block that is used twice, and a head that is not used."""

    def __init__(self, width=64, depth=5, words=97, dropout=0.1):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.unused = nn.Embedding(words, width), nn.Linear(width, 40)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.1)

    def forward(self, ids):
        x = self.words(ids)
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x)
        return self.head(x).transpose(1, 2)


def tall(**options):
    """Its activations dominate, on `texts()`."""
    return Tower(**options)


def wide(**options):
    """Its weights dominate, on `texts(rows=2, length=8)`."""
    return Tower(**{"width": 192, "depth": 6, **options})


def convolutional(activation=nn.ReLU):
    torch.manual_seed(1)
    stages = [
        nn.Sequential(nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24), activation(inplace=True))
        for _ in range(6)
    ]
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5)]
    return nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), *stages, *pooled)


def blockless():
    torch.manual_seed(1)
    layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(64, 5))


def texts(count=4, rows=16, length=48):
    ids = torch.randint(97, (count, 2, rows, length), generator=torch.Generator().manual_seed(2))
    return [(pair[0].clone(), pair[1].clone()) for pair in ids]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def held_bytes(*holders):
    """Of the distinct tensors in RAM, among modules, optimizers and lists."""
    tensors = []
    for holder in holders:
        if isinstance(holder, nn.Module):
            holder = [*holder.parameters(), *holder.buffers()]
        elif isinstance(holder, torch.optim.Optimizer):
            holder = [value for state in holder.state.values() for value in state.values()]
        tensors += [each for each in holder if torch.is_tensor(each) and not is_on_disk(each)]
    return sum({each.data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def spill_files():
    """The address ranges of this process's mapped files that have no name."""
    with Path("/proc/self/maps").open() as maps:
        lines = [line.split() for line in maps if re.search(r"/#\d+ \(deleted\)", line)]
    return [(*(int(end, 16) for end in line[0].split("-")), line[5]) for line in lines]


def is_on_disk(tensor):
    return any(low <= tensor.data_ptr() < high for low, high, _ in spill_files())


class Run:
    """Trains, and measures the last window's peak with the pool's own counters."""

    def __init__(
        self, model, batches, forward=classify, make_optimizer=adamw, ema=False, **options
    ):
        self.model, self.optimizer = model, make_optimizer(model)
        self.ema = stoker.EMA(model, 0.9) if ema else None
        self.accelerator = accelerate(model, self.optimizer, ema=self.ema, **options)
        self.plan, self.losses = None, []
        torch.manual_seed(3)
        last = len(batches) - options.get("grad_accum_steps", 1)
        for number, batch in enumerate(batches):
            if number == last:
                self.accelerator.last_output = None
                gc.collect()
                averages = self.ema.state_dict()["averages"].values() if ema else []
                own = held_bytes(model, self.optimizer, batch, averages)
                others = stoker.pool_stats().live_bytes - own
                stoker.reset_pool_peak()
            self.losses.append(self.accelerator.step(batch, forward).item())
        self.peak = stoker.pool_stats().peak_bytes - others
        self.plan, self.random = self.accelerator.plan, torch.get_rng_state()

    def results(self):
        return [
            self.losses,
            self.model.state_dict(),
            self.optimizer.state_dict()["state"],
            self.ema.state_dict() if self.ema else None,
            self.random,
        ]


def smallest_budget(model, batch, forward=classify, make_optimizer=adamw, **options):
    """The one that a refusal names."""
    accelerator = accelerate(model, make_optimizer(model), memory_budget=100, **options)
    with pytest.raises(ValueError, match="cannot be met") as refusal:
        accelerator.step(batch, forward)
    return int(re.search(r"'(\d+)KiB'", str(refusal.value))[1]) * 1024
