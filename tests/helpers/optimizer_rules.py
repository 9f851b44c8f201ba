"""Each of Stoker's optimizers beside its oracle, for the tests on the CPU and on a GPU."""

import torch
from torch import optim

import stoker


class PlainLion(optim.Optimizer):
    """Chen et al. (2023), algorithm 2."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, maximize=False):
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                g = -weight.grad if group["maximize"] else weight.grad
                m = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                change = (beta1 * m + (1 - beta1) * g).sign() + group["weight_decay"] * weight
                weight -= group["lr"] * change
                m.copy_(beta2 * m + (1 - beta2) * g)


# Stoker's class, its oracle, and the options of both.
RULES = {
    "adamw": (stoker.FusedAdamW, optim.AdamW, {}),
    "adamw without decay": (
        stoker.FusedAdamW,
        optim.AdamW,
        {"lr": 0.01, "weight_decay": 0, "amsgrad": True, "maximize": True},
    ),
    "lion": (stoker.Lion, PlainLion, {}),
    "lion decayed": (stoker.Lion, PlainLion, {"lr": 0.01, "weight_decay": 0.5, "maximize": True}),
    "sgd": (stoker.SGD, optim.SGD, {}),
    "sgd dampened": (stoker.SGD, optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    "sgd nesterov": (
        stoker.SGD,
        optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    ),
    "rmsprop": (stoker.RMSProp, optim.RMSprop, {"eps": 1e-3}),
    "rmsprop centered": (
        stoker.RMSProp,
        optim.RMSprop,
        {"eps": 1e-3, "centered": True, "momentum": 0.5, "weight_decay": 0.1, "maximize": True},
    ),
    "adafactor": (stoker.Adafactor, optim.Adafactor, {"eps": (1e-7, 1e-3)}),
    "adafactor decayed": (
        stoker.Adafactor,
        optim.Adafactor,
        {"lr": 0.7, "eps": (0.5, 2.0), "d": 1.1, "weight_decay": 0.1, "maximize": True},
    ),
    "muon": (stoker.Muon, optim.Muon, {"lr": 0.02}),
    "muon plain": (
        stoker.Muon,
        optim.Muon,
        {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3},
    ),
}
