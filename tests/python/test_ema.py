import copy

import pytest
import torch
from support import Weights, accelerate, assert_identical, dot, run_python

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
