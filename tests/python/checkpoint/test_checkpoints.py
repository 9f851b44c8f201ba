"""`Accelerator.save` and `load`."""

import collections
import json
import math
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import flip_byte, seed_everything
from safetensors.torch import load_file, load_model
from support import (
    accelerate,
    assert_identical,
    classify,
    labelled,
    run_python,
    small_mlp,
    snapshot,
)
from torch import nn
from torch.optim import lr_scheduler

import stoker

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
    "NAdam": torch.optim.NAdam,
    "ASGD": torch.optim.ASGD,
    "FusedAdamW": stoker.FusedAdamW,
    "8-bit": lambda parameters: stoker.FusedAdamW(parameters, state_bits=8),
    "Lion": stoker.Lion,
    "Adafactor": stoker.Adafactor,
    "Muon": stoker.Muon,
}
SCHEDULERS = {
    "cosine": lambda optimizer: stoker.create_cosine_schedule(optimizer, 2, 12),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 12),
    "LambdaLR": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "CyclicLR": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 4])],
        [3],
    ),
}


def make(optimizer="AdamW", scheduler="cosine", seed=0, **options):
    seed_everything(seed)
    model = nn.Sequential(
        nn.Linear(12, 400), nn.BatchNorm1d(400), nn.Dropout(0.2), nn.Linear(400, 5)
    )
    made = OPTIMIZERS[optimizer](model.parameters())
    attached = {"scheduler": SCHEDULERS[scheduler](made), "ema": stoker.EMA(model, 0.9)}
    return accelerate(
        model, made, **attached | {"grad_accum_steps": 4, "max_grad_norm": 1} | options
    )


def train(accelerator, steps):
    for _ in range(steps):
        accelerator.step(labelled(1)[0], classify)
    return accelerator


def whole_state(accelerator):
    """By the objects' own state dicts."""
    optimizer = accelerator.optimizer
    return [
        snapshot(accelerator.model),
        [
            {key: value.clone() for key, value in state.items()}
            for state in optimizer.state.values()
        ],
        [group["lr"] for group in optimizer.param_groups],
        [average.clone() for average in accelerator._ema.state_dict()["averages"].values()],
        [accelerator.updates, accelerator._ema.updates, torch.get_rng_state()],
    ]


@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in OPTIMIZERS),
        *({"scheduler": name} for name in SCHEDULERS),
        {"dtype": "fp16", "loss_scale": stoker.LossScaleConfig(2**20, growth_interval=3)},
        {"dtype": "p=bf16", "optimizer": "8-bit"},
        {"dtype": "p=bf16", "optimizer": "FusedAdamW"},
        {"dtype": "p=bf16", "optimizer": "Lion"},
        {"dtype": "p=bf16", "optimizer": "SGD"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.parametrize("stop", [20, 22], ids=["between windows", "mid-window"])
def test_a_resumed_run_is_the_unbroken_one(options, stop, tmp_path):
    expected = whole_state(train(make(**options), 40))
    train(make(**options), stop).save(tmp_path)
    resumed = make(**options, seed=1)
    resumed.load(tmp_path)
    train(resumed, 5).load(tmp_path)
    assert_identical(whole_state(train(resumed, 40 - stop)), expected)


def test_saving_leaves_no_trace_in_the_run(tmp_path):
    expected = whole_state(train(make(), 12))
    accelerator = make()
    for _ in range(12):
        train(accelerator, 1).save(tmp_path)
    assert_identical(whole_state(accelerator), expected)


def test_a_background_save_holds_only_the_old_values(tmp_path):
    accelerator = train(make(), 4)
    expected = whole_state(accelerator)
    accelerator.save(tmp_path, background=True)
    train(accelerator, 8).load(tmp_path)
    assert_identical(whole_state(accelerator), expected)


def test_a_background_save_ends_before_the_process_does(tmp_path):
    result = run_python(f"""
        import torch, stoker
        torch.manual_seed(1)
        model = torch.nn.Linear(3000, 3000)
        accelerator = stoker.Accelerator(model, stoker.Lion(model.parameters()))
        accelerator.save("{tmp_path}", background=True)
    """)
    assert result.returncode == 0, result.stderr
    torch.manual_seed(1)
    saved, other = nn.Linear(3000, 3000), nn.Linear(3000, 3000)
    stoker.load_weights(other, tmp_path)
    assert_identical(other.state_dict(), saved.state_dict())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 12, sparse=False), nn.Linear(12, 50, bias=False)
        self.head.weight = self.embed.weight


def test_tied_weights_are_stored_once_and_stay_one_tensor(tmp_path):
    accelerate(saved := Tied()).save(tmp_path)
    assert list(load_file(tmp_path / "model.safetensors")) == ["embed.weight"]
    accelerate(loaded := Tied()).load(tmp_path)
    load_model(theirs := Tied(), tmp_path / "model.safetensors")
    for model in (loaded, theirs):
        assert model.head.weight is model.embed.weight
        assert_identical(model.head.weight, saved.head.weight)


def test_the_directory_is_safetensors_and_json(tmp_path):
    accelerator = train(make(), 4)
    accelerator.save(tmp_path)
    assert {path.suffix for path in tmp_path.glob("[!.]*")} == {".json", ".safetensors"}
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for part in manifest["parts"].values():
        assert "file" not in part or load_file(tmp_path / part["file"]["name"])
    assert_identical(load_file(tmp_path / "model.safetensors"), accelerator.model.state_dict())
    moment = accelerator.optimizer.state[accelerator.model[0].weight]["exp_avg"]
    assert_identical(
        load_file(tmp_path / "optimizer.safetensors")["state/0.weight/exp_avg"], moment
    )


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, "one layer"])
def test_a_wrapped_models_checkpoint_loads_strictly_into_the_bare_one(wrap, tmp_path):
    bare = small_mlp()
    wrapped = (
        nn.Sequential(torch.compile(bare[0]), *bare[1:]) if wrap == "one layer" else wrap(bare)
    )
    (accelerator := accelerate(wrapped, ema=stoker.EMA(wrapped))).save(tmp_path)
    small_mlp().load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    accelerate(other := small_mlp(), ema=stoker.EMA(other)).load(tmp_path)
    assert_identical(other.state_dict(), bare.state_dict())
    accelerator.load(tmp_path)


def test_lazy_layers_extra_state_sparse_gradients_and_outside_parameters(tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head, self.calls = nn.Embedding(9, 4, sparse=True), nn.LazyLinear(1), 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    def run(steps, load):
        seed_everything()
        model, temperature = Odd(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1, momentum=0.5)
        accelerator = accelerate(model, optimizer, grad_accum_steps=2)
        accelerator.save(tmp_path / "unrun")
        if load:
            accelerator.load(tmp_path)
        for _ in range(steps):
            model.calls += 1
            accelerator.step(
                torch.randint(9, (3,)),
                lambda m, ids: (m.head(m.table(ids)) * temperature).square().mean(),
            )
        accelerator.save(tmp_path)
        return [*model.parameters(), temperature, model.calls]

    expected = run(6, load=False)
    run(3, load=False)
    assert_identical(run(3, load=True), expected)


class Holder:
    __slots__ = ("value",)

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def round_trip(value, directory):
    accelerator = accelerate(nn.Linear(1, 1))
    accelerator.register_state("../a b", holder := Holder(value))
    accelerator.save(directory)
    holder.value = None
    accelerator.load(directory)
    return holder.value


def test_registered_state_comes_back_as_it_went(tmp_path):
    plain = {
        "numbers": [0, -(2**63), 2**200, 0.1, 1e300, -0.0, 2.0, math.inf, True, None],
        "text": ["", 'é "\n\\ \0 😀', b"\0\xff", Path("a/b")],
        "$tensor": {"!tuple": 1, "$$": {"$float": "nan"}},
        "containers": [(1, (2,)), {1: "a", (2, 3): "b"}, {4}, collections.Counter("aab"), {}, []],
        "queue": collections.deque([1, 2], maxlen=3),
        "torch": [torch.bfloat16, torch.device("cpu")],
        "numpy": [np.float32(0.5), np.arange(3, dtype=np.uint32)],
    }
    assert repr(round_trip(plain, tmp_path)) == repr(plain)
    assert math.isnan(round_trip(math.nan, tmp_path))
    types = [
        torch.bool,
        torch.int16,
        torch.float64,
        torch.complex64,
        torch.complex128,
        torch.bfloat16,
    ]
    tensors = {
        "types": [torch.randn(3, 2).to(dtype).T for dtype in types],
        "a/b": torch.ones(()),
        "a": {"b": torch.empty(0, 3)},
        "__metadata__": torch.arange(4)[1:].expand(2, 3),
    }
    assert_identical(round_trip(tensors, tmp_path), tensors)


def test_what_cannot_be_saved_is_refused_by_its_path(tmp_path):
    with pytest.raises(TypeError, match=r"\['inner'\]\[0\], which is a object"):
        round_trip({"inner": [object()]}, tmp_path)
    with pytest.raises(ValueError, match="nested more than"):
        round_trip((cycle := [], cycle.append(cycle)), tmp_path)
    with pytest.raises(ValueError, match="'meta' is a Meta"):
        round_trip({"meta": torch.ones(1, device="meta")}, tmp_path)
    with pytest.raises(TypeError, match="needs state_dict"):
        make().register_state("count", 3)
    assert not list(tmp_path.iterdir())


def test_a_second_accelerator_is_saved_with_the_first(tmp_path):
    first, second = make(), train(make("Lion"), 6)
    first.register_state("critic", second)
    first.save(tmp_path)
    expected = whole_state(train(second, 6))
    first.load(tmp_path)
    assert_identical(whole_state(train(second, 6)), expected)
    second.register_state("generator", first)
    with pytest.raises(ValueError, match="registered with itself"):
        first.save(tmp_path)


def edit_manifest(directory, old, new):
    text = (directory / "manifest.json").read_text()
    assert old in text
    (directory / "manifest.json").write_text(text.replace(old, new, 1))


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


DAMAGE = {
    "random.safetensors.* checksum": lambda d: flip_byte(d / "random.safetensors"),
    "damaged.*ema.safetensors": lambda d: flip_byte(d / "ema.safetensors", 12),
    "optimizer.safetensors' has .* bytes": lambda d: cut(d / "optimizer.safetensors"),
    "model.safetensors' is missing": lambda d: (d / "model.safetensors").unlink(),
    "manifest.json: invalid JSON": lambda d: cut(d / "manifest.json"),
    "manifest.json.* checksum": lambda d: edit_manifest(d, '"updates": 2', '"updates": 3'),
    "version 5, which is newer": lambda d: edit_manifest(d, '"version": 1', '"version": 5'),
    "nested more than 64": lambda d: (d / "manifest.json").write_text("[" * 100_000),
    "limit is 100000000": lambda d: (d / "manifest.json").open("r+").truncate(2**31),
    "some other program's": lambda d: (d / "manifest.json").write_text('{"name": "app"}'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name_with_nothing_loaded(message, tmp_path):
    train(make(), 8).save(tmp_path)
    DAMAGE[message](tmp_path)
    accelerator = train(make(seed=1), 5)
    before = whole_state(accelerator)
    with pytest.raises(ValueError, match=message) as error:
        accelerator.load(tmp_path)
    assert str(tmp_path) in str(error.value)
    assert_identical(whole_state(accelerator), before)


def test_a_manifest_with_a_bom_and_crlf_is_not_damaged(tmp_path):
    saved, other = train(make(), 4), make(seed=1)
    saved.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig", newline="\r\n")
    other.load(tmp_path)
    assert_identical(whole_state(other), whole_state(saved))


class Refusing(Holder):
    def load_state_dict(self, value):
        if value != self.value:
            raise KeyError("not mine")


def test_a_checkpoint_of_another_run_is_refused_with_nothing_changed(tmp_path):
    saved = train(make(), 8)
    saved.register_state("last", Holder(1))
    saved.save(tmp_path)
    for options, error, message in [
        ({"optimizer": "Lion"}, ValueError, "'adamw', but this run's is 'lion'"),
        ({"scheduler": "LambdaLR"}, ValueError, "'LRSchedule', but this run's is 'LambdaLR'"),
        ({}, KeyError, "not mine"),
    ]:
        expected = whole_state(train(make(**options, seed=1), 12))
        other = train(make(**options, seed=1), 6)
        other.register_state("last", Refusing(2))
        with pytest.raises(error, match=message):
            other.load(tmp_path)
        assert_identical(whole_state(train(other, 6)), expected)


def test_another_model_or_set_up_is_named(tmp_path):
    accelerate(small_mlp()).save(tmp_path)
    with pytest.raises(ValueError, match="missing keys: 'weight', 'bias'; unexpected keys: '0"):
        accelerate(nn.Linear(1, 1)).load(tmp_path)
    wider = nn.Sequential(nn.Linear(12, 33), nn.Tanh(), nn.Dropout(), nn.Linear(33, 6))
    with pytest.raises(ValueError, match=r"'3.bias' is a tensor of shape \[5\].* \[6\]|'3.weight'"):
        accelerate(wider).load(tmp_path)
    model = small_mlp()
    with pytest.raises(ValueError, match="has no 'ema', but this run has"):
        accelerate(model, ema=stoker.EMA(model)).load(tmp_path)
    with pytest.raises(ValueError, match=r"group 0 has '3\.bias' where this run's has no more"):
        accelerate(model, torch.optim.SGD(model[0].parameters())).load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        accelerate(model).load(tmp_path / "absent")
    accelerate(model, ema=stoker.EMA(model)).save(tmp_path)
    with pytest.warns(UserWarning, match="no 'ema', so that part"):
        accelerate(model).load(tmp_path)


def test_saving_again_replaces_the_checkpoint_and_keeps_the_users_files(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    accelerator = make()
    counts = []
    for _ in range(3):
        train(accelerator, 4).save(tmp_path)
        counts.append(len(list(tmp_path.iterdir())))
    assert len(set(counts)) == 1
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    (fresh := make()).load(tmp_path)
    assert fresh.updates == 3


def test_a_failed_save_is_raised_and_harms_no_earlier_one(tmp_path, capfd):
    accelerator = train(make(), 4)
    accelerator.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    train(accelerator, 4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (45_000, limits[1])
    )  # The optimizer's file is larger.
    try:
        with pytest.raises(OSError, match=r"optimizer.*too large"):
            accelerator.save(tmp_path)
        accelerator.save(tmp_path, background=True)
        with pytest.raises(OSError, match="too large"):
            accelerator.wait_for_save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "A save in the background failed" in capfd.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_averages_are_not_saved_as_the_weights(tmp_path):
    accelerator = make()
    with accelerator._ema.average_parameters(), pytest.raises(RuntimeError, match="leave average_"):
        accelerator.save(tmp_path)
