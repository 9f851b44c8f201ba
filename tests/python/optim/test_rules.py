"""One table puts each of Stoker's optimizers through the same tests."""

import copy
import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from optimizer_rules import RULES
from support import Weights, accelerate, assert_identical, assert_near, dot, snapshot
from torch import optim

import stoker

each_rule = pytest.mark.parametrize("name", RULES)


def weights_for(name):
    matrices = [torch.randn(33, 9).t(), torch.randn(300, 70), torch.randn(5, 41)]
    others = [
        torch.randn(()),
        torch.randn(70_001),
        torch.randn(4, 5, 3, 3).to(memory_format=torch.channels_last),
        torch.randn(6, 1, 1, 7),
    ]
    return Weights(*matrices, *([] if name.startswith("muon") else others))


def build(name, model, oracle=False):
    return RULES[name][oracle](model.parameters(), **RULES[name][2])


def give_gradients(*models, seed):
    generator = torch.Generator().manual_seed(seed)
    for index, weights in enumerate(zip(*(model.values for model in models), strict=True)):
        gradient = torch.randn(weights[0].shape, generator=generator)
        for weight in weights:
            sits_out = (index, seed) == (2, 1)
            weight.grad = None if sits_out else gradient.to(weight.dtype, copy=True)


def assert_same_change(name, ours, expected, start, tolerance=2e-5):
    """Errors are measured against the change, and the rounding of an fp32 weight."""
    tolerance = 0.05 if name.startswith("muon") else tolerance  # Both sides iterate in bf16.
    for got, wanted, first in zip(ours, expected, start, strict=True):
        rounding = 4 * torch.finfo(got.dtype).eps * first.abs().max().item()
        assert_near(got.double() - first, wanted.double() - first, tolerance, rounding / tolerance)


@each_rule
def test_alone_it_follows_its_oracle_in_float64(name, variant):
    model = weights_for(name)
    start, plain = snapshot(model), copy.deepcopy(model).double()
    ours, theirs = build(name, model), build(name, plain, oracle=True)
    for step in range(5):
        give_gradients(model, plain, seed=step)
        ours.step()
        theirs.step()
    assert_same_change(name, snapshot(model), snapshot(plain), start)
    assert_identical(model.values[0].grad.double(), plain.values[0].grad)
    states = ours.state_dict()["state"], theirs.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5, check_dtype=False)


@each_rule
@pytest.mark.parametrize("adopted", [False, True])
def test_in_an_accelerator_it_is_fused_with_clipping_and_ema(name, adopted):
    model = weights_for(name)
    start, plain = snapshot(model), copy.deepcopy(model).double()
    ours = build(name, model, oracle=adopted and not name.startswith("lion"))
    theirs = build(name, plain, oracle=True)
    ema, averages = stoker.EMA(model, 0.5, warmup=False), snapshot(plain)
    accelerator = accelerate(model, ours, ema=ema, max_grad_norm=100)
    for step in range(4):
        accelerator.backward(model.values[0].sum())
        give_gradients(model, plain, seed=step)
        accelerator.update()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 100)
        theirs.step()
        torch._foreach_lerp_(averages, snapshot(plain), 0.5)
    assert accelerator.report().features["optimizer"].endswith(", fused")
    assert_same_change(name, snapshot(model), snapshot(plain), start)
    assert_same_change(name, ema.state_dict()["averages"].values(), averages, start)


@each_rule
def test_float64_and_gapped_weights_take_the_same_rule_by_torchs_ops(name):
    model = weights_for(name).double()
    model.values[0].data = torch.randn(9, 66, dtype=torch.float64)[:, ::2]
    start, plain = snapshot(model), copy.deepcopy(model)
    ours, theirs = build(name, model), build(name, plain, oracle=True)
    accelerator = accelerate(model, ours)
    for step in range(3):
        accelerator.backward(model.values[0].sum())
        give_gradients(model, plain, seed=step)
        accelerator.update()
        theirs.step()
    assert "on torch's ops" in accelerator.report()
    assert_same_change(name, snapshot(model), snapshot(plain), start, tolerance=1e-10)


@each_rule
def test_state_goes_to_and_from_its_oracle(name):
    model = weights_for(name)
    start, plain = snapshot(model), copy.deepcopy(model)
    unbroken, saved = build(name, plain, oracle=True), None
    for step in range(4):
        optimizer = RULES[name][step % 2](model.parameters())  # The options travel too.
        optimizer.load_state_dict(saved or build(name, model).state_dict())
        give_gradients(model, plain, seed=step)
        optimizer.step()
        unbroken.step()
        saved = optimizer.state_dict()
    assert_same_change(name, snapshot(model), snapshot(plain), start)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_from_a_file_bit_for_bit_on_any_threads(name, dtype, tmp_path, set_threads):
    model = weights_for(name).to(dtype)
    optimizer = build(name, model)
    give_gradients(model, seed=0)
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    twin = copy.deepcopy(model)
    resumed = build(name, twin)
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_identical(resumed.state_dict()["state"], optimizer.state_dict()["state"])

    give_gradients(model, twin, seed=2)
    optimizer.step()
    if not name.startswith(("muon", "adafactor")):  # These sum by torch's ops.
        set_threads(5)
    resumed.step()
    assert_identical(snapshot(twin), snapshot(model))


@each_rule
def test_a_gradient_that_is_not_finite_changes_nothing(name):
    model = Weights(torch.randn(4, 3), torch.randn(2, 2))
    optimizer = build(name, model)
    accelerator = accelerate(model, optimizer)
    accelerator.step([1.0, 1.0], dot)
    before = snapshot(model), copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.warns(UserWarning, match=r"'values\.1' is not finite"):
        accelerator.step([1.0, float("inf")], dot)
    assert_identical((snapshot(model), optimizer.state_dict()["state"]), before)


@each_rule
def test_empty_frozen_and_sparse_parameters(name):
    embedding = torch.nn.Embedding(9, 4, sparse=True)
    model = Weights(embedding.weight, torch.randn(0, 3), torch.randn(2, 2))
    model.values[2].requires_grad_(False)
    plain = copy.deepcopy(model)
    embedding(torch.tensor([1, 1, 5])).square().sum().backward()
    plain.values[0].grad = embedding.weight.grad.to_dense()
    model.values[1].grad = torch.zeros(0, 3)
    build(name, model).step()
    build(name, plain).step()
    assert_identical(snapshot(model), snapshot(plain))


@pytest.mark.parametrize("name", [name for name in RULES if name != "sgd"])
def test_state_of_the_wrong_shape_is_refused_with_nothing_changed(name):
    def stepped(*shape):
        model = Weights(torch.randn(2, 2), torch.randn(shape))
        optimizer = build(name, model)
        give_gradients(model, seed=0)
        optimizer.step()
        return model, optimizer

    model, optimizer = stepped(3, 4)
    other = stepped(4, 3)[1]
    other.param_groups[0]["lr"] = 123.0
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"state '\w+' has shape \[4, [13]\]"):
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_identical(optimizer.state_dict()["state"], before["state"])

    weights = snapshot(model)
    optimizer.state[model.values[1]] = other.state_dict()["state"][1]
    with pytest.raises(ValueError, match="has shape"):
        optimizer.step()
    assert_identical(snapshot(model), weights)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (stoker.Lion, stoker.FusedAdamW, "lacks 'exp_avg_sq'"),
        (stoker.FusedAdamW, stoker.Lion, "has 'exp_avg_sq', which lion does not keep"),
    ],
)
def test_state_of_another_optimizer_is_refused(source, target, message):
    model = Weights(torch.randn(3))
    optimizer = source(model.parameters())
    give_gradients(model, seed=0)
    optimizer.step()
    with pytest.raises(ValueError, match=message):
        target(model.parameters()).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("name", ["adamw", "lion", "sgd", "rmsprop", "adafactor", "muon"])
def test_its_defaults_are_the_oracles_and_those_of_cpp(name):
    ours, theirs = (kind([torch.zeros(2, 2)]).defaults for kind in RULES[name][:2])
    assert {key: theirs.get(key, value) for key, value in ours.items()} == ours
    assert ours == stoker._C.rule_options(name, {})
    in_order = [list(inspect.signature(kind).parameters) for kind in RULES[name][:2]]
    shared = [key for key in in_order[0] if key in in_order[1]]
    assert shared == in_order[1][: len(shared)]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (stoker.FusedAdamW, {"lr": -1}, "lr must be finite and 0 or more, but got -1"),
        (
            stoker.FusedAdamW,
            {"betas": (0.9, 1)},
            r"betas must .* less than 1, but got \(0.9, 1.0\)",
        ),
        (stoker.FusedAdamW, {"betas": 0.9}, "betas must be 2 numbers"),
        (stoker.FusedAdamW, {"state_bits": 16}, "state_bits must be one of 32, 8, but got 16"),
        (stoker.FusedAdamW, {"weight_decy": 0}, "did you mean 'weight_decay'"),
        (stoker.Lion, {"lr": "3e-4"}, "lr must be a number, but got '3e-4'"),
        (stoker.Lion, {"weight_decay": float("nan")}, "weight_decay must be finite"),
        (stoker.SGD, {"nesterov": True}, "nesterov needs a momentum"),
        (stoker.RMSProp, {"alpha": 1.5}, "alpha must"),
        (stoker.Adafactor, {"beta2_decay": 0.8}, "beta2_decay must be finite and 0 or less"),
        (stoker.Adafactor, {"eps": (None, None)}, "second entry of eps"),
        (stoker.Muon, {"adjust_lr_fn": "rms"}, "adjust_lr_fn must be one of"),
    ],
)
def test_a_bad_setting_is_refused_by_name_in_a_group_too(kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind([torch.zeros(2)], **options)
    optimizer = kind([{"params": [torch.zeros(2)], "name": "a key of the user's"}])
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.add_param_group({"params": [torch.zeros(2)], **options})
    assert len(optimizer.param_groups) == 1


def test_a_bad_edit_of_a_later_group_is_refused_before_any_weight_moves():
    model = Weights(1.0, 1.0)
    optimizer = stoker.SGD([{"params": [weight]} for weight in model.values])
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr must be finite"):
        accelerate(model, optimizer).step([1.0, 1.0], dot)
    assert [weight.item() for weight in model.values] == [1, 1]


def test_muon_gives_adamw_whatever_is_not_its_kind_of_matrix():
    model = Weights(torch.randn(7), torch.randn(2, 3, 4), torch.randn(5, 6))
    plain = copy.deepcopy(model)
    groups = [{"params": model.values[:2]}, {"params": model.values[2:], "use_muon": False}]
    ours = stoker.Muon(groups, lr=0.01, adamw_betas=(0.5, 0.8))
    theirs = optim.AdamW(plain.parameters(), 0.01, (0.5, 0.8), weight_decay=0.1)
    for step in range(3):
        give_gradients(model, plain, seed=step)
        ours.step()
        theirs.step()
    torch.testing.assert_close(snapshot(model), snapshot(plain))


def test_complex_weights_are_stepped_as_torch_steps_them():
    model = Weights(torch.randn(5, dtype=torch.complex64))
    plain = copy.deepcopy(model)
    model.values[0].grad = plain.values[0].grad = torch.randn(5, dtype=torch.complex64)
    stoker.FusedAdamW(model.parameters(), 0.1).step()
    optim.AdamW(plain.parameters(), 0.1).step()
    torch.testing.assert_close(snapshot(model), snapshot(plain))


def test_centered_rmsprop_stays_finite_under_a_steady_gradient():
    model = Weights(torch.zeros(1000))
    model.values[0].grad = torch.randn(1000)
    optimizer = stoker.RMSProp(model.parameters(), alpha=0.5, centered=True)
    plain = Weights(torch.zeros(1000, dtype=torch.float64))
    plain.values[0].grad = model.values[0].grad.double()
    oracle = optim.RMSprop(plain.parameters(), alpha=0.5, centered=True)
    for _ in range(10):
        optimizer.step()
        oracle.step()
    assert_near(model.values[0], plain.values[0], 1e-3)

    # The variance halves at each step, and is soon all rounding. A step is at most lr g / eps.
    for _ in range(50):
        optimizer.step()
    in_gradients = -model.values[0] / model.values[0].grad
    assert (in_gradients >= -plain.values[0] / plain.values[0].grad).all()
    assert (in_gradients <= 60 * 1e-2 / 1e-8).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_it_takes_closures_and_hooks_and_can_be_copied(duplicate):
    model = Weights(1.0)
    model, optimizer = duplicate((model, stoker.SGD(model.parameters(), 0.25, momentum=0.5)))
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(model.values[0].item()))

    def closure():
        loss = model.values[0].square()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 1
    accelerate(model, optimizer).step([1.0], dot)
    assert calls == [0.5, 0.0]


def test_a_grad_scaler_and_torchs_schedulers_drive_it():
    model = Weights(0.0)
    optimizer = stoker.SGD(model.parameters(), 1.0)
    scaler = torch.amp.GradScaler("cpu")
    scheduler = partial(optim.lr_scheduler.ExponentialLR, gamma=0.5)(optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model.values[0] * 1).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert model.values[0] == -1.5


def test_numpy_values_are_taken_as_settings():
    options = {"lr": np.float32(0.5), "betas": np.array([0.5, 0.25]), "maximize": np.True_}
    defaults = stoker.Lion([torch.zeros(1)], **options).defaults
    assert defaults == {"lr": 0.5, "betas": (0.5, 0.25), "weight_decay": 0, "maximize": True}
