"""The update's kernels, against torch's optimizers in float64 and against the CPU's kernel."""

import copy
import random
from functools import partial

import pytest
import torch
from devices import DEVICE, accelerate, assert_close, counters, driver, no_waiting, only_stand_in
from optimizer_rules import RULES
from support import Weights, assert_identical, assert_near
from support import accelerate as accelerate_on_cpu
from torch import optim
from torch.utils._pytree import tree_map_only

import stoker

ELEMENTWISE = [name for name in RULES if not name.startswith(("adafactor", "muon"))]


def awkward_weights():
    """Many tensors, so that there are several launches; short, long, empty and permuted ones."""
    sizes = [random.Random(seed).randrange(1, 700) for seed in range(130)]
    return [
        torch.randn(33, 9).t(),
        torch.randn(()),
        torch.randn(0),
        torch.randn(40_001),
        torch.randn(4, 5, 3, 3).to(memory_format=torch.channels_last),
        *(torch.randn(size) for size in sizes),
    ]


def step_with(accelerator, gradients):
    """Moves the gradients before the update, which is then all that the device is given."""
    weights = list(accelerator.model.parameters())
    accelerator.backward(weights[0].sum())
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.to(weight.device, weight.dtype, copy=True)
    accelerator.update()


def gradients_for(model):
    return [torch.randn(weight.shape) for weight in model.parameters()]


def assert_trains_as_float64(ours, theirs, method, weights=None, **options):
    model = Weights(*(weights or awkward_weights()))
    plain = copy.deepcopy(model).double()
    oracle, ema = theirs(plain.parameters()), stoker.EMA(model, 0.9, warmup=False)
    averages = [weight.detach().clone() for weight in plain.parameters()]
    accelerator = accelerate(model, ours(model.parameters()), ema=ema, **options)
    for _ in range(3):
        step_with(accelerator, gradients := gradients_for(model))
        for weight, gradient in zip(plain.parameters(), gradients, strict=True):
            weight.grad = gradient.double()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        oracle.step()
        torch._foreach_lerp_(averages, [weight.detach() for weight in plain.parameters()], 0.1)
        assert accelerator.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert method in accelerator.report().features["optimizer"]
    for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(got.detach().cpu(), wanted.detach(), 1e-5, floor=1)
    with ema.average_parameters():
        for got, wanted in zip(model.parameters(), averages, strict=True):
            assert_near(got.detach().cpu(), wanted, 1e-5, floor=1)
    return accelerator


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_rule_with_clipping_and_an_ema(name):
    ours, theirs, options = RULES[name]
    assert_trains_as_float64(partial(ours, **options), partial(theirs, **options), ", fused")


def test_a_rule_on_whole_matrices():
    ours, theirs, options = RULES["adafactor"]
    weights = [torch.randn(33, 9), torch.randn(300)]
    assert_trains_as_float64(partial(ours, **options), partial(theirs, **options), "fused", weights)


def test_groups_keep_their_own_settings():
    def grouped(parameters):
        weights = list(parameters)
        return optim.AdamW([{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.1}])

    assert_trains_as_float64(grouped, grouped, ", fused")


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_weights_at_any_address(offset):
    model, plain = Weights(torch.zeros(1)).to(DEVICE), torch.randn(5000)
    memory = torch.cat([torch.ones(offset), plain, torch.ones(9)]).to(DEVICE)
    model.values[0].data = memory[offset:-9]
    accelerator = accelerate(model, stoker.SGD(model.parameters(), 0.5), max_grad_norm=0)
    step_with(accelerator, [gradient := torch.randn(5000)])
    assert_close(memory.cpu(), torch.cat([torch.ones(offset), plain - gradient / 2, torch.ones(9)]))


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.bfloat16, stoker.FusedAdamW),
        (torch.float16, stoker.FusedAdamW),
        (torch.bfloat16, partial(optim.SGD, momentum=0.9)),
        (torch.float32, partial(stoker.FusedAdamW, state_bits=8, amsgrad=True)),
    ],
)
def test_narrow_weights_and_state_round_as_on_the_cpu(dtype, make):
    """A product that is fused on one side alone tips a few roundings the other way."""
    weights = [torch.randn(size).to(dtype) for size in (9_001, 4_096, 7)]
    weights[1] *= 1e-5
    models = [Weights(*map(torch.clone, weights)) for _ in range(2)]
    scale = stoker.LossScaleConfig(initial_scale=1)
    sides = [
        build(model, make(model.parameters(), lr=1e-2), max_grad_norm=0, loss_scale=scale)
        for build, model in zip((accelerate, accelerate_on_cpu), models, strict=True)
    ]
    for _ in range(3):
        gradients = gradients_for(models[1])
        for side in sides:
            step_with(side, gradients)
    assert sides[0].report().features["optimizer"].endswith(", fused")
    for ours, cpus in zip(*(model.parameters() for model in models), strict=True):
        differs = ~torch.isclose(ours.detach().cpu(), cpus.detach(), rtol=1e-5, atol=1e-7)
        assert differs.float().mean() < 0.002
        states = sides[0].optimizer.state[ours], sides[1].optimizer.state[cpus]
        for name, state in states[1].items():
            close = torch.isclose(states[0][name].cpu().float(), state.float(), atol=1e-6)
            assert (~close).float().mean() < 0.002, name


def test_huge_gradients_are_clipped_and_not_skipped():
    model = Weights(torch.zeros(2), torch.zeros(3))
    accelerator = accelerate(model, optim.SGD(model.parameters(), lr=1.0))
    for _ in range(2):
        step_with(accelerator, [torch.tensor([3e30, 4e30]), torch.zeros(3)])
    assert accelerator.grad_norm == pytest.approx(5e30)
    assert_close(model.values[0].detach().cpu(), torch.tensor([-1.2, -1.6]))


@pytest.mark.parametrize("kernels", ["right", pytest.param("not built", marks=only_stand_in)])
def test_an_average_of_infinities_and_integers(kernels):
    model = Weights(torch.tensor([1.0, -torch.inf]))
    model.register_buffer("count", torch.tensor(0))
    ema = stoker.EMA(model, 0.5, warmup=False)
    with driver(kernels=kernels):
        accelerator = accelerate(model, optim.SGD(model.parameters(), lr=0.5), ema=ema)
        for _ in range(2):
            model.count += 1
            step_with(accelerator, [torch.tensor([0.5, 0.0])])
    with ema.average_parameters():
        assert model.values[0].tolist() == [0.6875, -torch.inf]
        assert model.count.item() == 2


@pytest.mark.parametrize("fused", [None, True])
def test_the_host_does_not_wait_and_the_optimizer_stays_usable(fused):
    model = Weights(*awkward_weights()[3:]).to(DEVICE)
    model.register_buffer("count", torch.tensor(0, device=DEVICE))
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    schedule = stoker.create_cosine_schedule(optimizer, 2, 10)
    accelerator = accelerate(model, optimizer, scheduler=schedule, ema=stoker.EMA(model))
    gradients = [torch.ones_like(weight) for weight in model.parameters()]
    for _ in range(2):
        step_with(accelerator, gradients)
    with no_waiting():
        for _ in range(3):
            step_with(accelerator, gradients)
    assert schedule.last_epoch == 5
    model.values[0].grad = gradients[0]
    optimizer.step()
    step_with(accelerator, gradients)
    assert [state["step"].item() for state in optimizer.state.values()][:2] == [7, 6]


@only_stand_in
def test_many_tensors_take_few_launches():
    model = Weights(*(torch.randn(50) for _ in range(100)))
    accelerator = accelerate(model, optim.AdamW(model.parameters()), ema=stoker.EMA(model))
    step_with(accelerator, gradients_for(model))
    before = torch.ops.stand_in.launches(), counters()["out"]
    step_with(accelerator, gradients_for(model))
    assert torch.ops.stand_in.launches() - before[0] == 4
    assert counters()["out"] - before[1] == 24


SCHEDULES = {
    "cosine": lambda optimizer: stoker.create_cosine_schedule(optimizer, 2, 12),
    "one cycle": lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("bad", [[4], [0], [3, 4, 5], [9]])
@pytest.mark.parametrize("reads_counts", [False, True])
def test_a_skip_that_is_learnt_of_late_leaves_no_trace(schedule, bad, reads_counts):
    gradients = [[torch.randn(300), torch.randn(5)] for _ in range(10)]
    poisoned = [torch.zeros(300), torch.full((5,), torch.inf)]

    def train(sequence):
        model = Weights(torch.ones(300), torch.ones(5))
        model.register_buffer("count", torch.tensor(0))
        optimizer, ema = optim.AdamW(model.parameters(), 0.1), stoker.EMA(model, 0.5)
        accelerator = accelerate(
            model, optimizer, scheduler=SCHEDULES[schedule](optimizer), ema=ema
        )
        updates = 0
        for each in sequence:
            model.count = torch.tensor(-1 if each is poisoned else 1, device=DEVICE)
            step_with(accelerator, each)
            updates += each is not poisoned
            assert not reads_counts or accelerator.updates == updates
        state = accelerator.state_dict()
        kept = [list(model.parameters()), optimizer.state_dict()["state"], ema.state_dict()]
        return accelerator, kept, (state["scheduler"], state["optimizer"]["param_groups"])

    with pytest.warns(UserWarning, match="'values.1' is not finite"):
        ours, *state = train([poisoned if i in bad else each for i, each in enumerate(gradients)])
    _, *expected = train([each for i, each in enumerate(gradients) if i not in bad])
    assert (ours.updates, ours.skipped) == (10 - len(bad), len(bad))
    assert_identical(state[0], expected[0])
    assert state[1] == expected[1]


def cloned(tree):
    """The stand-in cannot do a `deepcopy`."""
    return tree_map_only(torch.Tensor, torch.clone, tree)


def test_what_the_user_sets_after_a_skipped_update_stays():
    model = Weights(torch.ones(3))
    optimizer = optim.AdamW(model.parameters())
    ema = stoker.EMA(model)
    accelerator = accelerate(model, optimizer, scheduler=SCHEDULES["cosine"](optimizer), ema=ema)
    step_with(accelerator, [torch.ones(3)])
    saved, average = cloned((optimizer.state_dict(), ema.state_dict()))
    for gradient in (1.0, 1.0, torch.nan):
        step_with(accelerator, [torch.full((3,), gradient)])
    optimizer.load_state_dict(cloned(saved))
    ema.load_state_dict(average)
    optimizer.param_groups[0]["lr"] = 0.25
    with pytest.warns(UserWarning, match="skipped"):
        assert accelerator.skipped == 1
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert_identical(optimizer.state_dict()["state"], saved["state"])
    assert_identical(ema.state_dict(), average)


def test_the_last_skip_of_an_accelerator_that_is_dropped_is_taken_back():
    model = Weights(torch.ones(3))
    optimizer = optim.AdamW(model.parameters())
    schedule = SCHEDULES["cosine"](optimizer)
    accelerator = accelerate(model, optimizer, scheduler=schedule)
    for gradient in (1.0, 1.0, torch.nan):
        step_with(accelerator, [torch.full((3,), gradient)])
    with pytest.warns(UserWarning, match="skipped"):
        del accelerator
    assert (optimizer.state[model.values[0]]["step"].item(), schedule.last_epoch) == (2, 2)


@only_stand_in
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("adamw", "torch's fused op"),
        ("adamw without decay", "torch's fused op"),
        ("sgd", "torch's fused op"),
        ("sgd dampened", "torch's fused op"),
        ("sgd nesterov", "torch's fused op"),
        ("lion", "on torch's ops"),
    ],
)
def test_a_build_without_nvcc_takes_torchs_ops(name, method):
    ours, theirs, options = RULES[name]
    with driver(kernels="not built"):
        accelerator = assert_trains_as_float64(
            partial(ours, **options), partial(theirs, **options), method
        )
        assert "without nvcc" in accelerator.report().features["kernels"]


@only_stand_in
@pytest.mark.parametrize(("kernels", "why"), [("wrong", "disagrees"), ("refused", "kernel image")])
def test_a_kernel_that_fails_its_check_is_not_used(kernels, why):
    with driver(kernels=kernels), pytest.warns(UserWarning, match=f"CUDA update kernel .*{why}"):
        accelerator = assert_trains_as_float64(optim.Adam, optim.Adam, "torch's fused op")
    assert why in accelerator.report()
