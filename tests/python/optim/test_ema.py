import copy

import pytest
import torch
from support import Weights, accelerate, assert_identical, classify, dot, labelled, run_python
from torch import nn

import stoker


def average(ema, index=0):
    return ema.state_dict()["averages"][f"values.{index}"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_by_itself_it_follows_the_rule_in_fp32_or_wider(dtype):
    model = Weights(torch.ones(20, dtype=dtype))
    ema = stoker.EMA(model, decay=0.999, warmup=False)
    model.values[0].data.fill_(2)
    ema.update()
    wide = torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(average(ema), torch.full((20,), 1.001, dtype=wide))


def test_an_update_by_hand_does_not_count_twice_while_an_accelerator_has_it():
    model = Weights(0.0)
    ema = stoker.EMA(model, decay=0.5, warmup=False)
    accelerator = accelerate(model, ema=ema, grad_accum_steps=4)
    for _ in range(8):
        accelerator.step([-1.0], dot)
        ema.update()
    assert (ema.updates, average(ema)) == (2, 1.25)
    del accelerator
    ema.update()
    assert (ema.updates, average(ema)) == (3, 1.625)


def test_the_averages_stand_in_for_the_weights_and_are_not_trained():
    model = Weights(0.0)
    ema = stoker.EMA(model, decay=0.5, warmup=False)
    accelerator = accelerate(model, ema=ema)
    accelerator.step([-2.0], dot)
    with ema.average_parameters():
        assert model.values[0] == 1
        with pytest.raises(RuntimeError, match=r"leave average_parameters\(\) first"):
            accelerator.step([-2.0], dot)
    assert (model.values[0], average(ema), accelerator.updates) == (2, 1, 1)


def test_it_follows_a_change_of_the_weights_layout():
    model = Weights(torch.randn(4, 5, 3, 3))
    ema, start = stoker.EMA(model, decay=0.5, warmup=False), model.values[0].detach().clone()
    model.to(memory_format=torch.channels_last)
    accelerate(model, ema=ema).step([2.0], dot)
    torch.testing.assert_close(average(ema), start - 1)


def test_state_goes_through_a_file(tmp_path):
    model = Weights(torch.randn(3), torch.randn(2, 2))
    ema, restored = stoker.EMA(model, 0.5, warmup=False), stoker.EMA(model)
    accelerate(model, ema=ema).step([1.0, 1.0], dot)
    torch.save(ema.state_dict(), tmp_path / "ema.pt")
    restored.load_state_dict(torch.load(tmp_path / "ema.pt", weights_only=True))
    assert_identical(restored.state_dict(), ema.state_dict())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Weights(torch.ones(3)), r"no average for 'values\.1'"),
        (Weights(torch.ones(3), torch.ones(4)), r"'values\.1' has shape \[4\]"),
        (Weights(torch.ones(3), torch.ones(2), 1.0), r"'values\.2', which the model lacks"),
    ],
)
def test_state_of_another_model_is_refused_whole(other, message):
    ema = stoker.EMA(Weights(torch.zeros(3), torch.zeros(2)))
    before = copy.deepcopy(ema.state_dict())
    with pytest.raises(ValueError, match=message):
        ema.load_state_dict(stoker.EMA(other, 0.5).state_dict())
    assert_identical(ema.state_dict(), before)


@pytest.mark.parametrize("decay", [-0.1, 1.5, float("nan")])
def test_a_decay_out_of_range_is_refused(decay):
    with pytest.raises(ValueError, match="decay must be from 0 to 1"):
        stoker.EMA(Weights(0.0), decay)


def test_a_copy_follows_the_copy_of_its_model():
    ema = stoker.EMA(Weights(0.0), 0.5, warmup=False)
    twin = copy.deepcopy(ema)
    twin.model.values[0].data.fill_(2)
    twin.update()
    assert (average(twin), average(ema)) == (1, 0)


def test_buffers_are_averaged_or_copied_and_caches_are_left_out():
    model = torch.nn.BatchNorm1d(1, momentum=1)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("wide_mask", model.mask.double())
    model.register_buffer("cache", torch.zeros(3), persistent=False)
    model.num_batches_tracked.fill_(2**40)
    ema = stoker.EMA(model, 0.5, warmup=False)
    accelerate(model, ema=ema).step(torch.tensor([[7.0], [9.0]]), lambda model, x: model(x).sum())
    assert ema.state_dict()["averages"].keys() == model.state_dict().keys()
    with ema.average_parameters():
        assert (model.running_mean, model.num_batches_tracked) == (4, 2**40 + 1)
        assert model.mask.tolist() == model.wide_mask.tolist() == [0, -torch.inf]
    assert model.running_mean == 8


def test_it_follows_a_buffer_that_the_model_replaces():
    model = Weights(0.0)
    model.register_buffer("level", torch.zeros(1))
    ema = stoker.EMA(model, 0.5, warmup=False)
    for level, expected in [([2.0], [1]), ([4.0, 6.0], [4, 6])]:
        model.level = torch.tensor(level)
        ema.update()
        assert ema.state_dict()["averages"]["level"].tolist() == expected


def test_it_resumes_midway_bit_for_bit():
    def train(model, state, batches):
        ema = stoker.EMA(model, 0.9)
        ema.load_state_dict(state or ema.state_dict())
        accelerator = accelerate(model, ema=ema, grad_accum_steps=4)
        for batch in batches:
            accelerator.step([batch], dot)
        return ema.state_dict()

    batches, model = torch.randn(40, 33), Weights(torch.zeros(33))
    resumed = train(model, train(model, None, batches[:20]), batches[20:])
    assert_identical(resumed, train(Weights(torch.zeros(33)), None, batches))
    assert resumed["updates"] == 10


def test_it_stays_in_ram_for_a_model_on_another_device():
    """torch's lazy device stands in for a GPU: its tensors have no memory on the CPU."""
    result = run_python("""
        import stoker, torch, torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
        model = torch.nn.Linear(1, 1, bias=False).to("lazy")
        torch.nn.init.zeros_(model.weight)
        in_ram, beside = (stoker.EMA(model, 0.5, device=d, warmup=False) for d in ("cpu", None))
        model.weight.grad = torch.ones(1, 1, device="lazy")
        stoker.Lion(model.parameters(), lr=2).step()
        for ema, device in [(in_ram, "cpu"), (beside, "lazy")]:
            ema.update()
            average = ema.state_dict()["averages"]["weight"]
            assert (average.device.type, average.item()) == (device, -1), average
        assert model.weight.item() == -2
    """)
    assert result.returncode == 0, result.stderr


def frozen_base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 4096).requires_grad_(False), nn.Linear(4096, 5))


def is_shared(ema, model):
    average = ema.state_dict()["averages"]["0.weight"]
    return torch._C._data_address(average) == torch._C._data_address(model[0].weight)


def test_a_frozen_weights_average_takes_no_memory_through_steps_swaps_and_a_resume(tmp_path):
    for resumes in (False, True):
        model = frozen_base()
        ema = stoker.EMA(model, 0.5)
        accelerator = accelerate(model, torch.optim.SGD(model[1].parameters(), 0.01), ema=ema)
        if resumes:
            accelerator.load(tmp_path / "saved")
        for batch in labelled(2):
            accelerator.step(batch, classify)
            with ema.average_parameters():
                model(batch[0])
        if not resumes:
            accelerator.save(tmp_path / "saved")
        assert is_shared(ema, model)


@pytest.mark.parametrize("write", ["in place", "data", "numpy", "numpy from before", "training"])
def test_a_frozen_weight_that_changes_after_all_is_averaged(write):
    model = frozen_base()
    weight = model[0].weight
    first, array = weight.clone(), weight.numpy() if write == "numpy from before" else None
    ema = stoker.EMA(model, 0.75, warmup=False)
    if write == "training":
        weight.requires_grad_()
        accelerate(model, ema=ema).step(None, lambda *_: (-weight.sum(), 1))
    else:
        views = {"in place": lambda: weight, "data": lambda: weight.data, "numpy": weight.numpy}
        values = views.get(write, lambda: array)()
        values += 1
        ema.update()
    torch.testing.assert_close(weight, first + 1)
    torch.testing.assert_close(ema.state_dict()["averages"]["0.weight"], first + 0.25)


def test_a_frozen_weight_that_changes_during_a_swap_is_put_back():
    model = frozen_base()
    first = model[0].weight.clone()
    with stoker.EMA(model).average_parameters():
        model[0].weight.zero_()
    assert_identical(model[0].weight, first)
