"""Every pair of values of two options, in a few seeded runs that are each held to plain PyTorch."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from jobs import WIDTH, WORDS, Block, config, data_ranks, on_ranks, size_of
from torch import nn, optim

import stoker

pytestmark = pytest.mark.slow

# Stoker's side, and the plain one. A large epsilon keeps rounding from being magnified.
ADAM = {"lr": 0.02, "eps": 1e-2}
OPTIMIZERS = {
    "sgd": 2 * [partial(optim.SGD, lr=0.1, momentum=0.9)],
    "adamw": 2 * [partial(optim.AdamW, **ADAM)],
    "8-bit": [partial(stoker.FusedAdamW, state_bits=8, **ADAM), partial(optim.AdamW, **ADAM)],
    "adafactor": [partial(each, eps=(1e-4, 1e-3)) for each in (stoker.Adafactor, optim.Adafactor)],
    "unfused": 2 * [partial(optim.Adagrad, **ADAM)],
}
VALUES = {
    "dtype": ["fp32", "bf16", "fp16", "f8_e4m3"],
    "window": [1, 3],
    "optimizer": list(OPTIMIZERS),
    "recompute": [False, True],
    "offload": [False, True],
    "compile": [False, True],
    "mesh": [None, "dp:2", "fsdp:2", "tp:2"],
    "resume": [False, True],
}
USUAL = {name: values[0] for name, values in VALUES.items()}
SPLIT = ["fsdp:2", "tp:2"]

# The pairs that cannot work, and the words that their refusal must have.
REFUSED = {
    frozenset(pair.items()): words
    for pair, words in [
        ({"compile": True, "offload": True}, "compile=True.*memory_budget"),
        ({"compile": True, "dtype": "f8_e4m3"}, "compile=True.*FP8"),
        *(({"compile": True, "mesh": mesh}, f"compile=True.*{mesh}") for mesh in SPLIT),
        *(({"offload": True, "mesh": mesh}, f"memory_budget.*{mesh}") for mesh in SPLIT),
        *(({"optimizer": "adafactor", "mesh": mesh}, "Adafactor") for mesh in SPLIT),
        *(({"optimizer": "8-bit", "mesh": mesh}, "8-bit|state_bits") for mesh in SPLIT),
    ]
}

# Of the weights' whole change, by the coarsest thing in the run. Dropping a micro-batch or a rank,
# or losing the optimizer's state, gives more than 0.25.
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2, "8-bit": 5e-2, "f8_e4m3": 0.2}
ROWS, UPDATES = 12, 4


def pairs_in(case):
    return {frozenset(pair) for pair in itertools.combinations(case.items(), 2)}


def covering_cases():
    """Greedily, until each pair that can work is in some case."""
    cases = [dict(zip(VALUES, row, strict=True)) for row in itertools.product(*VALUES.values())]
    left = set().union(*map(pairs_in, cases)) - REFUSED.keys()
    random.Random(0).shuffle(cases)
    allowed = [(case, pairs) for case in cases if not (pairs := pairs_in(case)) & REFUSED.keys()]
    while left:
        # Compiling is slow, so it loses a tie.
        case, pairs = max(allowed, key=lambda each: (len(each[1] & left), not each[0]["compile"]))
        assert pairs & left
        left -= pairs
        yield case


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(Block(dropout=0.0) for _ in range(2))
        self.wide = nn.ModuleList(
            nn.ModuleDict({"up": nn.Linear(WIDTH, 600), "down": nn.Linear(600, WIDTH)})
            for _ in range(4)
        )
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.2)

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        for layers in self.wide:
            x = x + layers.down(F.gelu(layers.up(x)))
        return self.head(x)


def loss_of(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def windows():
    return torch.randint(WORDS, (UPDATES, ROWS, 9), generator=torch.Generator().manual_seed(2))


def flat(weights):
    return torch.cat([tensor.flatten() for tensor in weights.values()])


def plainly(case):
    model = Model()
    optimizer = OPTIMIZERS[case["optimizer"]][1](model.parameters())
    for window in windows():
        loss_of(model, window).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return flat(model.state_dict())


def accelerator_for(case):
    model = Model()
    options = config(
        case["mesh"],
        dtype=case["dtype"],
        grad_accum_steps=case["window"],
        gradient_checkpointing=case["recompute"],
        memory_budget="1.5MiB" if case["offload"] else None,
        compile=case["compile"],
        compile_mode="default",
    )
    optimizer = OPTIMIZERS[case["optimizer"]][0](model.parameters())
    scale = stoker.LossScaleConfig(initial_scale=256) if case["dtype"] == "fp16" else None
    return stoker.Accelerator(model, optimizer, config=options, device="cpu", loss_scale=scale)


def train(case, folder, rank=0):
    """The weights, and whether a run that is resumed midway ends with the very same."""
    ranks = data_ranks(case["mesh"])

    def go_on(accelerator, some_windows):
        for window in some_windows:
            for batch in window.chunk(ranks)[rank % ranks].chunk(case["window"]):
                accelerator.step(batch, loss_of)
        return flat(accelerator.full_state_dict())

    accelerator = accelerator_for(case)
    go_on(accelerator, windows()[:2])
    if case["resume"]:
        accelerator.save(folder)
    weights = go_on(accelerator, windows()[2:])

    features, plan = accelerator.report().features, accelerator.plan
    assert accelerator.updates == UPDATES
    assert features["precision"].startswith(case["dtype"])
    assert features["compile"].endswith("graphs compiled: 1") == case["compile"]
    assert (
        not case["offload"]
        or plan.offload_optimizer
        or plan.offload_weights
        or plan.offload_activations
    )
    if case["resume"]:
        resumed = accelerator_for(case)
        resumed.load(folder)
        assert torch.equal(go_on(resumed, windows()[2:]), weights)
    return weights


def name_of(case):
    chosen = {name: value for name, value in dict(case).items() if value != USUAL[name]}
    return "-".join(
        name if value is True else f"{name}={value}" for name, value in sorted(chosen.items())
    )


@pytest.mark.parametrize("case", list(covering_cases()), ids=name_of)
def test_options_together_train_as_plain_pytorch_does(case, tmp_path):
    work = partial(train, case, tmp_path / "saved")
    results = on_ranks(size_of(case["mesh"]), work) if case["mesh"] else [work()]
    start, expected = flat(Model().state_dict()), plainly(case)
    tolerance = max(TOLERANCES.get(case[name], 0) for name in ("dtype", "optimizer"))
    for weights in results:
        assert (weights - expected).norm() <= tolerance * (expected - start).norm()


@pytest.mark.parametrize("pair", REFUSED, ids=name_of)
def test_a_pair_that_cannot_work_is_refused_before_any_step(pair):
    case = USUAL | dict(pair)

    def refuse(_rank):
        with pytest.raises(ValueError, match=REFUSED[pair]):
            accelerator_for(case)

    on_ranks(size_of(case["mesh"]), refuse) if case["mesh"] else refuse(0)
