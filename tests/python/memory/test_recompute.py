"""Recomputation of blocks."""

import copy
import pickle

import pytest
import torch
from support import accelerate, assert_identical, small_mlp
from torch import nn

import stoker


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 256))
        self.rest = nn.Sequential(
            nn.BatchNorm1d(256), nn.GELU(), nn.Dropout(0.3), nn.Linear(256, 12)
        )

    def forward(self, x, *, gain=1.0):
        return x + gain * self.rest(self.up(x))


class Awkward(nn.Module):
    """A frozen embedding, a block that is used twice, and a head that is not used."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 12).requires_grad_(False)
        self.blocks, self.unused = nn.ModuleList(Block() for _ in range(6)), nn.Linear(1, 1)

    def forward(self, ids):
        x = self.embed(ids)
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x=x, gain=0.5)
        return x.square().mean()


def trained(prepare=lambda model: model, **options):
    torch.manual_seed(0)
    model = prepare(Awkward())
    accelerator = accelerate(model, torch.optim.SGD(model.parameters(), 0.01), **options)
    tracker = stoker.MemoryTracker("cpu")
    tracker.start()
    tracker.phase("before")
    tracker.phase("steps")
    for _ in range(3):
        accelerator.step(torch.randint(50, (1024,)), lambda model, ids: model(ids))
    phases = tracker.stop()["phases"]
    return [model.state_dict(), torch.rand(4)], phases["steps"]["peak_mb"] - phases["before"][
        "peak_mb"
    ]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_checkpointing": True},
        {"prepare": stoker.apply_activation_checkpointing},
        {
            "prepare": lambda model: stoker.apply_activation_checkpointing(model, (Block, nn.GELU)),
            "gradient_checkpointing": True,
        },
    ],
    ids=["option", "found", "by type"],
)
def test_recomputation_is_exact_and_takes_less_memory(options, dtype):
    expected, plain_growth = trained(dtype=dtype)
    ours, growth = trained(dtype=dtype, **options)
    assert_identical(ours, expected)
    assert growth < 0.4 * plain_growth


def hugging_face(name):
    import transformers

    sizes = {
        "vocab_size": 50,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=64)
    ids = torch.randint(50, (2, 9))
    return transformers.AutoModelForCausalLM.from_config(
        config
    ), lambda model: model(ids, labels=ids).loss


def from_timm(name):
    import timm

    images = torch.randn(2, 3, 32, 32)
    return timm.create_model(name), lambda model: model(images).square().mean()


@pytest.mark.parametrize(
    ("make", "name", "count"),
    [(hugging_face, "GPT2", 2), (hugging_face, "Llama", 2), (from_timm, "resnet18", 8)],
)
def test_the_blocks_of_real_models_are_found(make, name, count):
    model, loss = make(name)
    results = []
    for each, recomputes in ((copy.deepcopy(model), False), (model, True)):
        torch.manual_seed(0)
        accelerator = accelerate(each.train(), gradient_checkpointing=recomputes)
        accelerator.step([], lambda model, _: loss(model))
        results.append(each.state_dict())
    assert_identical(*results)
    assert accelerator.report().features["recomputation"] == f"{count} calls of blocks"


def test_a_recomputed_model_can_be_copied_and_runs_without_an_accelerator():
    plain = nn.Sequential(small_mlp(), small_mlp()[1:3])
    model = stoker.apply_activation_checkpointing(copy.deepcopy(plain), nn.Linear)
    for each in (plain, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each(torch.ones(4, 12)).sum().backward()
        assert_identical([p.grad for p in each.parameters()], [p.grad for p in plain.parameters()])
        assert each.state_dict().keys() == plain.state_dict().keys()


def test_recomputation_that_would_do_nothing_says_so():
    with pytest.raises(ValueError, match=r"no repeated blocks.*'Linear'"):
        accelerate(small_mlp(), gradient_checkpointing=True)
    with pytest.raises(ValueError, match="no Conv2d"):
        stoker.apply_activation_checkpointing(small_mlp(), [nn.Conv2d])
    with pytest.raises(TypeError, match="classes of modules"):
        stoker.apply_activation_checkpointing(small_mlp(), ["Linear"])
    dicts = nn.ModuleList(nn.ModuleDict({"layer": nn.Linear(1, 1)}) for _ in range(2))
    for types, message in [((), "no repeated blocks"), (nn.ModuleDict, "has no forward")]:
        with pytest.raises(ValueError, match=message):
            stoker.apply_activation_checkpointing(dicts, types)
    accelerator = accelerate(Awkward(), gradient_checkpointing=True)
    with pytest.warns(UserWarning, match="recomputed nothing"):
        accelerator.step([], lambda model, _: model.unused.weight.sum())
