"""What `step` takes and returns, and accumulation."""

import collections
import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from support import (
    Weights,
    accelerate,
    assert_identical,
    classify,
    dot,
    labelled,
    small_mlp,
    snapshot,
)
from torch import nn

import stoker
from stoker import _tree


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, count: loss,
        lambda loss, count: (loss, count),
        lambda loss, count: [loss, torch.tensor(count)],
        lambda loss, count: {"loss": loss, "count": count, "note": "text"},
        lambda loss, count: {"loss": loss[None]},
    ],
)
def test_uneven_micro_batches_give_the_gradient_of_one_large_batch(pack):
    model = small_mlp()
    plain = copy.deepcopy(model)
    ((inputs, labels),) = labelled(1, (11, 12))
    accelerator = accelerate(model, grad_accum_steps=3)
    for batch in zip(inputs.split([1, 7, 3]), labels.split([1, 7, 3]), strict=True):
        loss = accelerator.step(batch, lambda m, b: pack(classify(m, b), len(b[0])))
        assert (loss.shape, loss.requires_grad) == ((), False)
        torch.testing.assert_close(loss, classify(plain, batch))

    classify(plain, (inputs, labels)).backward()
    for ours, before in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours, before - before.grad, rtol=0, atol=1e-6)


def test_the_count_outweighs_the_batch_size():
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=2)
    accelerator.step(torch.ones(5), lambda m, _: (4 * m.values[0], 1))
    accelerator.step(torch.ones(5), lambda m, _: (0 * m.values[0], 3))
    assert model.values[0] == -1.0


def test_a_micro_batch_with_no_samples_adds_nothing_though_its_mean_is_nan():
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=2)
    for gradient, count in [(torch.nan, 0), (2.0, 5), (torch.nan, 0), (torch.nan, 0)]:
        accelerator.step((gradient, count), lambda m, b: (b[0] * m.values[0], b[1]))
    assert (model.values[0], accelerator.updates, accelerator.skipped) == (-2.0, 1, 0)


def test_the_end_of_the_loader_closes_a_short_window():
    model = Weights(0.0)
    accelerator = accelerate(model, loader=[[1.0]] * 10, grad_accum_steps=4)
    for batch in accelerator.dataloader:
        accelerator.step(batch, dot)
    assert (model.values[0], accelerator.updates, len(accelerator.dataloader)) == (-3.0, 3, 10)


def test_update_waits_for_a_full_window_and_flush_does_not():
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=3)
    for gradient in (1.0, 3.0):
        accelerator.backward(gradient * model.values[0])
        accelerator.update()
    assert model.values[0] == 0
    accelerator.flush()
    accelerator.flush()
    assert (model.values[0], accelerator.updates, model.values[0].grad) == (-2.0, 1, None)


def test_gradients_from_before_a_window_do_not_count():
    model = Weights(0.0)
    accelerator = accelerate(model)
    (100 * model.values[0]).backward()
    accelerator.step([1.0], dot)
    assert model.values[0] == -1


@pytest.mark.parametrize("fused", [True, False])
def test_clipping_reports_the_norm_and_scales_to_the_limit(fused):
    model = Weights(0.0, 0.0)
    accelerator = accelerate(model, max_grad_norm=1, fused_optimizer=fused)
    assert accelerator.grad_norm is None
    accelerator.step([3.0, 4.0], dot)
    assert accelerator.grad_norm == 5
    assert [weight.item() for weight in model.values] == pytest.approx([-0.6, -0.8], abs=1e-6)


def test_a_huge_finite_gradient_is_clipped_and_not_skipped(variant):
    model = Weights(torch.zeros(2))
    accelerator = accelerate(model, max_grad_norm=1)
    accelerator.step([[3e30, 4e30]], dot)
    assert model.values[0].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_skips_the_whole_update(bad, fused):
    model = Weights(torch.ones(3), torch.ones(70_001))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    ema = stoker.EMA(model, 0.5)
    accelerator = accelerate(model, optimizer, scheduler=scheduler, ema=ema, fused_optimizer=fused)
    gradients = [torch.ones(3), torch.ones(70_001)]
    accelerator.step(gradients, dot)

    def state():
        return [snapshot(model), optimizer.state_dict()["state"], ema.state_dict()]

    before = copy.deepcopy(state())
    gradients[1][-1] = bad
    with pytest.warns(UserWarning, match="'values.1' is not finite"):
        accelerator.step(gradients, dot)
    assert_identical(state(), before)
    assert (accelerator.updates, accelerator.skipped, scheduler.last_epoch) == (1, 1, 1)
    assert "1 skipped" in accelerator.report()
    accelerator.step([1.0, 1.0], dot)
    assert accelerator.updates == 2


@pytest.mark.filterwarnings("ignore:Stoker skipped")
def test_endless_skipping_becomes_an_error_that_names_a_parameter():
    accelerator = accelerate(Weights(0.0))
    for _ in range(99):
        accelerator.step([torch.nan], dot)
    with pytest.raises(RuntimeError, match=r"100 updates in a row.*'values\.0'"):
        accelerator.step([torch.nan], dot)


def test_last_output_keeps_everything_detached():
    accelerator = accelerate(small_mlp())

    def forward(model, batch):
        return {"loss": classify(model, batch), "more": [model(batch[0]), "text"]}

    accelerator.step(labelled(1)[0], forward)
    logits, text = accelerator.last_output["more"]
    assert (logits.shape, logits.requires_grad, text) == ((8, 5), False, "text")


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor
    name: str


def test_tensors_are_reached_in_any_container_and_the_original_is_left_alone():
    from transformers import BatchEncoding

    one = torch.ones(2)
    packed = nn.utils.rnn.pack_sequence([one])
    batch = {"a": [Pair(one, 3), (Record(one, "x"),)], "b": BatchEncoding({"c": one}), "d": packed}
    moved = _tree.map_tensors(lambda tensor: tensor.to("meta"), batch)
    assert [tensor.is_meta for tensor in _tree.tensors_of(moved)] == [True] * 4
    assert not any(tensor.is_meta for tensor in _tree.tensors_of(batch))
    assert (moved["a"][0].right, moved["a"][1][0].name) == (3, "x")
    assert isinstance(moved["b"], BatchEncoding)
    assert moved["d"].batch_sizes is packed.batch_sizes


def test_a_batch_on_the_right_device_arrives_as_the_same_object():
    batch, seen = list(labelled(1)[0]), []
    accelerate(small_mlp()).step(batch, lambda m, b: seen.append(b) or classify(m, b))
    assert seen[0] is batch


def test_a_model_that_holds_its_accelerator_is_collected():
    model = small_mlp()
    model.accelerator = accelerate(model, ema=stoker.EMA(model))
    model.accelerator.step(labelled(1)[0], classify)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_verbose_prints_one_line_once(capsys):
    accelerator = accelerate(small_mlp(), verbose=True)
    for batch in labelled(3):
        accelerator.step(batch, classify)
    (line,) = capsys.readouterr().out.splitlines()
    assert "SGD, fused" in line


def test_the_report_names_what_ran_and_why_not():
    accelerator = accelerate(small_mlp(0.5).double())
    accelerator.step((torch.randn(8, 12).double(), torch.zeros(8).long()), classify)
    report = accelerator.report()
    assert report.ops["addmm"] == (0, 2, "not plain CPU tensors of fp32, bf16 or fp16 alike")
    assert "own step() as a parameter is not a plain, dense fp32 tensor" in report
    assert "fp64" in report.features["precision"]


def test_with_kernels_off_no_op_is_routed():
    accelerator = accelerate(small_mlp(0.5), kernels=False)
    accelerator.step(labelled(1)[0], classify)
    assert (accelerator.report().ops, accelerator.report().features["kernels"]) == ({}, "off")


def test_a_zero_grad_left_over_from_a_plain_loop_loses_nothing():
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=2)
    for gradient in (1.0, 3.0):
        accelerator.step([gradient], dot)
        accelerator.optimizer.zero_grad()
    assert model.values[0] == -2


def test_a_group_that_is_added_within_a_window_is_clipped_and_cleared():
    model = Weights(0.0, 0.0)
    optimizer = torch.optim.SGD([model.values[0]], 1)
    accelerator = accelerate(model, optimizer, grad_accum_steps=2, max_grad_norm=1)
    accelerator.step([3.0, 4.0], dot)
    optimizer.add_param_group({"params": [model.values[1]]})
    accelerator.step([3.0, 4.0], dot)
    assert (accelerator.grad_norm, model.values[1].grad) == (5, None)


def test_an_update_that_reaches_no_parameter_warns():
    model = Weights(0.0)
    accelerator = accelerate(model)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with pytest.warns(UserWarning, match="updated nothing"):
        accelerator.step([1.0], dot)


def test_a_zero_grad_before_the_update_drops_the_gradient_as_in_torch():
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=2)
    accelerator.backward(100 * model.values[0])
    accelerator.optimizer.zero_grad()
    accelerator.backward(2 * model.values[0])
    accelerator.update()
    assert model.values[0] == -1
