"""With no options, training is a plain loop's."""

import copy

import pytest
import torch
from support import Weights, classify, dot, labelled, small_mlp
from torch import nn

import stoker

QUIET = stoker.AcceleratorConfig(verbose=False)


def by_default(model, optimizer, **attached):
    return stoker.Accelerator(model, optimizer, config=QUIET, device="cpu", **attached)


def test_a_large_model_keeps_its_own_precision_and_is_told_of_a_faster_one():
    def precision_of(config):
        model = nn.Linear(1024, 1024)
        optimizer = torch.optim.SGD(model.parameters())
        accelerator = stoker.Accelerator(model, optimizer, config=config, device="cpu")
        with accelerator.scope():
            return model(torch.ones(2, 1024)).dtype, accelerator.report().features["precision"]

    dtype, said = precision_of(QUIET)
    assert dtype == torch.float32
    assert ("faster" in said) == (precision_of(QUIET.replace(dtype="auto"))[0] == torch.bfloat16)


def test_the_report_tells_the_types_of_frozen_weights():
    model = nn.Sequential(nn.Linear(30, 30).bfloat16().requires_grad_(False), nn.Linear(30, 10))
    report = by_default(model, torch.optim.SGD(model[1].parameters())).report()
    assert report.features["precision"] == "fp32, with weights in fp32 (25%) and bf16 (75%)"


class Tuned(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("kind", "max_norm"),
    [
        *[(kind, None) for kind in (torch.optim.SGD, stoker.SGD, torch.optim.Adagrad)],
        *[(kind, 1) for kind in (torch.optim.Adam, torch.optim.NAdam, Tuned, torch.optim.RMSprop)],
        *[(kind, 1) for kind in (stoker.FusedAdamW, stoker.Lion, torch.optim.Adafactor)],
    ],
)
def test_only_an_optimizer_that_normalises_its_step_is_clipped(kind, max_norm):
    plain, model = Weights(torch.ones(2)), Weights(torch.ones(2))
    optimizer = kind(plain.parameters(), lr=0.01)
    accelerator = by_default(model, kind(model.parameters(), lr=0.01))
    for gradient in ([300.0, 400.0], [-0.3, 0.1], [-20.0, 0.0]):
        accelerator.step([gradient], dot)
        plain.values[0].grad = torch.tensor(gradient)
        if max_norm:
            nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert accelerator.report().features["clipping"] == ("at norm 1" if max_norm else "off")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"amsgrad": 1, "maximize": 0}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": None}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": False}),
        (torch.optim.RMSprop, {"centered": "yes", "eps": 1e-3}),
    ],
)
def test_an_optimizer_takes_whatever_options_torch_does(kind, options):
    model = small_mlp()
    plain = copy.deepcopy(model)
    optimizer = kind(plain.parameters(), **options)
    config = QUIET.replace(max_grad_norm=0)
    accelerator = stoker.Accelerator(model, kind(model.parameters(), **options), config=config)
    for batch in labelled(3):
        accelerator.step(batch, classify)
        optimizer.zero_grad()
        classify(plain, batch).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_ema_warms_up(by_hand):
    model = Weights(0.0)
    ema, expected = stoker.EMA(model, 0.6), 0.0
    accelerator = by_default(model, stoker.SGD(model.parameters(), 1), ema=None if by_hand else ema)
    for update in range(1, 20):
        accelerator.step([-1.0], dot)
        ema.update()
        decay = min(0.6, (1 + update) / (10 + update))
        expected = decay * expected + (1 - decay) * update
        assert ema.state_dict()["averages"]["values.0"].item() == pytest.approx(expected)


def test_a_stored_ema_goes_on_as_it_began():
    ema = stoker.EMA(model := Weights(0.0))
    assert copy.deepcopy(ema).warmup
    ema.load_state_dict(stoker.EMA(model, warmup=False).state_dict())
    assert not ema.warmup


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("masked", [0.0, -torch.inf])
def test_averages_leave_a_mask_a_mask(dtype, masked):
    model = Weights(0.0)
    model.register_buffer("gate", torch.full((3,), float(masked == 0), dtype=dtype))
    ema, swa = stoker.EMA(model), stoker.SWA(model, 0, 0.1)
    for index in range(2):
        model.gate[index] = masked
        ema.update()
        swa.update(index)
    for average in (ema, swa):
        assert average.state_dict()["averages"]["gate"].tolist() == model.gate.tolist()
