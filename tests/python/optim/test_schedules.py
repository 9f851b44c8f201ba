import math
import pickle

import pytest
import torch
import transformers
from support import Weights, accelerate, dot
from torch.optim import SGD, lr_scheduler

import stoker


def optimizer_at(*rates):
    return SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])


def rates_of(scheduler, steps):
    rates = []
    for _ in range(steps):
        rates.append([group["lr"] for group in scheduler.optimizer.param_groups])
        assert scheduler.get_last_lr() == rates[-1]
        scheduler.optimizer.step()
        scheduler.step()
    return torch.tensor(rates, dtype=torch.float64)


@pytest.mark.parametrize(("warmup", "total"), [(0, 1), (0, 20), (7, 20), (19, 20)])
@pytest.mark.parametrize("name", ["cosine", "linear", "constant"])
def test_it_equals_the_schedule_of_transformers(name, warmup, total):
    ours = stoker.get_scheduler(name.upper(), optimizer_at(0.5, 0.01), warmup, total)
    theirs = transformers.get_scheduler(
        name.replace("constant", "constant_with_warmup"), optimizer_at(0.5, 0.01), warmup, total
    )
    assert isinstance(ours, lr_scheduler.LRScheduler)
    torch.testing.assert_close(rates_of(ours, total + 1), rates_of(theirs, total + 1))


@pytest.mark.parametrize("total", [4, 10, 57])
def test_one_cycle_equals_torchs(total):
    ours = stoker.get_scheduler("One-Cycle", optimizer_at(1), 0, total, 0.5, 0.5 / 25e4)
    theirs = lr_scheduler.OneCycleLR(optimizer_at(1), 0.5, total, cycle_momentum=False)
    torch.testing.assert_close(rates_of(ours, total), rates_of(theirs, total))


@pytest.mark.parametrize("name", ["cosine", "linear", "onecycle"])
def test_groups_keep_their_proportions_and_the_rate_stays_at_its_floor(name):
    scheduler = stoker.get_scheduler(name, optimizer_at(2, 1, 0), 2, 6, max_lr=1, min_lr=0.25)
    rates = rates_of(scheduler, 12).tolist()
    assert rates[:3] == [[0, 0, 0], [0.5, 0.25, 0], [1, 0.5, 0]]
    assert rates[6:] == [[0.25, 0.25, 0]] * 6


def test_it_counts_real_updates_only():
    model = Weights(0.0)
    optimizer = SGD(model.parameters(), 1e-3)
    scheduler = stoker.create_cosine_schedule(optimizer, 100, 1000)
    accelerator = accelerate(model, optimizer, scheduler=scheduler, grad_accum_steps=2)
    with pytest.warns(UserWarning, match="not finite"):  # noqa: PT031
        for batch in range(102):
            accelerator.step([math.inf if batch == 9 else 1.0], dot)
            scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(5e-4)


@pytest.mark.parametrize(
    "order",
    [
        "make optimizer schedule",
        "make schedule optimizer",
        "optimizer make schedule",
        "make schedule",
    ],
)
def test_it_resumes_whichever_is_restored_first(order, tmp_path):
    scheduler = stoker.create_cosine_schedule(optimizer_at(1), 0, 100)
    rates_of(scheduler, 50)
    torch.save([scheduler.optimizer.state_dict(), scheduler.state_dict()], tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    optimizer = optimizer_at(1)
    for action in order.split():
        if action == "make":
            resumed = stoker.create_cosine_schedule(optimizer, 0, 100)
        elif action == "optimizer":
            optimizer.load_state_dict(saved[0])
        else:
            resumed.load_state_dict(saved[1])
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5)
    assert rates_of(resumed, 5).equal(rates_of(scheduler, 5))


def test_a_group_that_is_added_later_joins_the_schedule():
    scheduler = stoker.get_scheduler("linear", optimizer_at(1), total_steps=4)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 2})
    scheduler.optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.75, 1.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cosin", 0, 9), "unknown schedule 'cosin'; did you mean 'cosine'"),
        (("cosine",), "needs total_steps"),
        (("linear", 10, 9), "warmup_steps is 10"),
        (("linear", -1, 9), "warmup_steps must"),
        (("linear", 0.1, 9), "warmup_steps must be an integer, but got 0.1"),
        (("linear", 0, 9, None, 2), "min_lr .* is 2, but the highest rate is 1"),
        (("constant", 0, 9, None, 0.5), "never falls"),
    ],
)
def test_a_bad_setting_is_refused_with_the_optimizer_untouched(arguments, message):
    optimizer = optimizer_at(1)
    before = optimizer.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        stoker.get_scheduler(arguments[0], optimizer, *arguments[1:])
    assert optimizer.state_dict() == before


def test_state_for_other_groups_is_refused():
    scheduler = stoker.get_scheduler("constant", optimizer_at(1))
    with pytest.raises(ValueError, match="rates for 2 parameter groups"):
        scheduler.load_state_dict(stoker.get_scheduler("constant", optimizer_at(2, 3)).state_dict())
    assert scheduler.get_last_lr() == scheduler.base_lrs == [1]


@pytest.mark.parametrize("steps", [2, 7])
@pytest.mark.parametrize("ours_first", [False, True])
def test_it_resumes_as_a_phase_of_a_sequence(steps, ours_first):
    def sequence():
        optimizer = optimizer_at(1)
        makers = [
            lambda: lr_scheduler.ExponentialLR(optimizer, 0.5),
            lambda: stoker.get_scheduler("linear", optimizer, 1, 20),
        ]
        phases = [make() for make in makers[:: -1 if ours_first else 1]]
        return lr_scheduler.SequentialLR(optimizer, phases, [4])

    unbroken, resumed = sequence(), sequence()
    rates_of(unbroken, steps)
    resumed.optimizer.load_state_dict(unbroken.optimizer.state_dict())
    resumed.load_state_dict(unbroken.state_dict())
    assert rates_of(resumed, 5).equal(rates_of(unbroken, 5))


def test_a_constant_schedule_lets_an_edit_last_and_can_be_pickled():
    scheduler = stoker.get_scheduler("constant", optimizer_at(1), 2)
    rates_of(scheduler, 2)
    scheduler = pickle.loads(pickle.dumps(scheduler))
    scheduler.optimizer.param_groups[0]["lr"] = 0.25
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]
