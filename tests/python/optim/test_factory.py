import json
import random

import pytest
import torch
from support import small_mlp
from torch.optim import lr_scheduler

import stoker
from stoker import OptimizerConfig, OptimizerFactory, SchedulerConfig

SCHEDULE = SchedulerConfig("cosine", 0.01, 0.001, warmup_steps=2, steps=10)
CONFIG = OptimizerConfig("adafactor", {"eps": (None, 3e-4), "maximize": True}, SCHEDULE)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("AdamW", stoker.FusedAdamW),
        ("fused_adamw", stoker.FusedAdamW),
        ("lion", stoker.Lion),
        ("SGD", stoker.SGD),
        ("rms-prop", stoker.RMSProp),
        ("adafactor", stoker.Adafactor),
        ("muon", stoker.Muon),
    ],
)
def test_it_makes_each_optimizer_with_its_schedule(name, kind):
    optimizer, scheduler = OptimizerFactory.create(
        name, small_mlp().parameters(), SCHEDULE, weight_decay=0.5
    )
    assert type(optimizer) is kind
    rates = []
    for _ in range(11):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert (rates[:3], rates[-1]) == ([0, 0.005, 0.01], 0.001)
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


def test_without_a_config_the_rate_is_the_optimizers_own():
    assert OptimizerFactory.create("lion", small_mlp())[1].get_last_lr() == [1e-4]
    assert OptimizerFactory.create("lion", small_mlp(), lr=0.5)[1].get_last_lr() == [0.5]


@pytest.mark.parametrize("as_mapping", [False, True])
def test_the_mask_spares_parameters_from_decay(as_mapping):
    model = small_mlp()
    decays = {name: name.endswith("weight") for name, _ in model.named_parameters()}
    mask = decays if as_mapping else lambda _, parameter: parameter.dim() > 1
    optimizer, _ = OptimizerFactory.create(
        "adamw", model, weight_decay_mask=mask, lr=1, weight_decay=0.5
    )
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert [parameter.mean().item() for parameter in model.parameters()] == [0.5, 1, 0.5, 1]


def test_registered_makers_are_used_and_cannot_be_replaced(monkeypatch):
    for registry in ("_optimizers", "_schedulers"):
        monkeypatch.setattr(OptimizerFactory, registry, dict(getattr(OptimizerFactory, registry)))
    stoker.register_optimizer("Adagrad", torch.optim.Adagrad)
    OptimizerFactory.register_scheduler(
        "halving", lambda optimizer, config: lr_scheduler.StepLR(optimizer, config.steps, 0.5)
    )
    optimizer, scheduler = OptimizerFactory.create(
        "adagrad", small_mlp(), {"scheduler_type": "Halving", "steps": 3}, lr_decay=0.5
    )
    assert (optimizer.defaults["lr"], optimizer.defaults["lr_decay"]) == (5e-5, 0.5)
    assert scheduler.step_size == 3
    with pytest.raises(ValueError, match="'adamw' is registered already"):
        stoker.register_optimizer("AdamW", torch.optim.AdamW)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adam", {}, "unknown optimizer 'adam'; did you mean 'adamw'"),
        ("lion", {"beta": 0.9}, "unknown option 'beta'; did you mean 'betas'"),
        ("sgd", {"scheduler_config": SCHEDULE, "lr": 0.5}, "lr is 0.5, but the SchedulerConfig's"),
        ("sgd", {"scheduler_config": {"scheduler_type": "liner"}}, "did you mean 'linear'"),
        ("sgd", {"scheduler_config": {"step": 3}}, "did you mean 'steps'"),
        ("sgd", {"scheduler_config": "cosine"}, "expected a SchedulerConfig"),
        ("sgd", {"weight_decay_mask": {"0.weight": True}}, r"check \['0.bias'"),
    ],
)
def test_a_bad_request_is_refused_by_name(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        OptimizerFactory.create(name, small_mlp(), **options)


@pytest.mark.parametrize("config", [CONFIG, OptimizerConfig(), SCHEDULE, stoker.LossScaleConfig(8)])
def test_a_config_goes_through_dicts_and_json(config):
    assert json.loads(config.to_json()) == json.loads(json.dumps(config.to_dict()))
    assert type(config).from_json(config.to_json()) == config
    assert type(config).from_dict(config.to_dict()) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(encoding, tmp_path):
    text = '{\n\t"Name": "Lion", "BETAS": [0.5, 0], "scheduler": {\n"learning_rate": 3E-4, "steps": 1e3, "scheduler_type": "Linear"}}\n'  # noqa: E501
    (tmp_path / "c.json").write_text(text, encoding=encoding, newline="\r\n")
    config = OptimizerConfig.from_json(tmp_path / "c.json")
    optimizer, scheduler = OptimizerFactory.from_config(config, small_mlp())
    assert (optimizer.defaults["betas"], scheduler.get_last_lr()) == ((0.5, 0), [3e-4])


def test_json_agrees_with_pythons_on_random_text_and_numbers():
    chance = random.Random(0)
    letters = '"\\/\b\f\n\r\t\x00\x1f az\x7fé€\uffff😀'
    for _ in range(300):
        values = {
            "name": "".join(chance.choices(letters, k=chance.randrange(9))),
            "real": chance.uniform(-1, 1) * 10.0 ** chance.randrange(-300, 300),
            "whole": chance.randrange(-(2**63), 2**63),
        }
        text = json.dumps(
            values, ensure_ascii=chance.random() < 0.5, indent=chance.choice([None, 1])
        )
        assert json.loads(OptimizerConfig.from_json(text).to_json()) == values


def test_damaged_json_is_refused_or_read_as_python_reads_it():
    chance, whole = random.Random(0), CONFIG.to_json().encode()
    refused = 0
    for _ in range(2000):
        at = chance.randrange(len(whole))
        damaged = whole[:at] + bytes([chance.randrange(256)]) + whole[at + chance.randrange(3) :]
        try:
            config = OptimizerConfig.from_json(damaged)
        except (ValueError, TypeError) as error:
            assert not isinstance(error, UnicodeError)  # noqa: PT017
            refused += 1
        else:
            assert OptimizerConfig.from_json(json.dumps(json.loads(damaged))) == config
    assert 1000 < refused < 2000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1: it is empty"),
        ('{"steps": 3 // three\n}', "column 13: JSON has no comments"),
        ('{"steps": 3,\n}', "line 2, column 1: expected a key"),
        ('{"steps": 3, "steps": 4}', "'steps' is given twice"),
        ('{"steps": 3, "Steps": 4}', "'steps' is given twice"),
        ('{"learning_rate": NaN}', "expected a finite number"),
        ('{"learning_rate": 1e999}', "expected a finite number"),
        ('{"learning_rate": "3e-4"}', "learning_rate must be a number, but got '3e-4'"),
        ('{"scheduler_type": "\\ud800"}', "surrogate"),
        (b'{"scheduler_type": "caf\xe9"}', "not UTF-8"),
        ("[1]", r"must be a JSON object, but got \[1\]"),
        pytest.param("[" * 100_000, "nested more than 64 deep", id="deep"),
        pytest.param(" " * 2_000_000, "at most 1048576 bytes", id="large"),
        ("schedule.json", r"pass Path\('schedule.json'\)"),
    ],
)
def test_bad_json_is_refused_with_its_cause(text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SchedulerConfig.from_json(text)
