import copy

import pytest
import torch
from support import Weights, assert_identical, snapshot
from torch import nn
from torch.optim import swa_utils

import stoker


def normed():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def started(model):
    swa = stoker.SWA(model, 0, 0.1)
    swa.update(0)
    return swa


def test_it_equals_torchs_averaged_model_and_sets_the_rate():
    model = normed()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    ours, theirs = stoker.SWA(model, 2, 0.05), swa_utils.AveragedModel(model)
    ours.attach_optimizer(optimizer)
    for epoch in range(6):
        for parameter in model.parameters():
            parameter.data.normal_()
        ours.update(epoch)
        assert optimizer.param_groups[0]["lr"] == (0.05 if epoch >= 2 else 1)
        if epoch >= 2:
            theirs.update_parameters(model)
    loader = [(torch.randn(8, 3), torch.zeros(8)) for _ in range(5)]
    ours.finalize(loader)
    swa_utils.update_bn(loader, theirs)
    theirs.module[1].num_batches_tracked.zero_()
    torch.testing.assert_close(snapshot(model), snapshot(theirs.module))
    assert ours.count == 4


@pytest.mark.parametrize(("sizes", "mean"), [((4, 4, 4), 3), ((4, 2, 2), 2.5)])
def test_statistics_weigh_each_sample_alike_and_the_rest_is_kept(sizes, mean):
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.3), nn.Dropout()).eval()
    model[1].train()
    model[0].num_batches_tracked.fill_(2**40 + 1)
    batches = [
        torch.full((size, 1), value) for size, value in zip(sizes, (1.0, 2.0, 6.0), strict=True)
    ]
    started(model).finalize(batches)
    assert model[0].running_mean.item() == pytest.approx(mean)
    assert (model[0].num_batches_tracked, model[0].momentum) == (2**40 + 1, 0.3)
    assert [module.training for module in model.modules()] == [False, False, True]


@pytest.mark.parametrize(
    ("loader", "message"),
    [([torch.ones(8, 3), torch.ones(8, 5)], "cannot be multiplied"), ([], "gave no samples")],
)
def test_a_failure_leaves_the_model_as_it_was(loader, message):
    model = normed()
    swa = started(model)
    model[0].weight.data.add_(1)
    before = snapshot(model)
    with pytest.raises((RuntimeError, ValueError), match=message):
        swa.finalize(loader)
    assert_identical(snapshot(model), before)
    assert model[1].momentum == 0.1


def test_bf16_weights_are_averaged_in_fp32_and_state_is_restored():
    model = Weights(torch.tensor([1e4], dtype=torch.bfloat16))
    swa = stoker.SWA(model, 0, 0.1)
    for epoch, value in enumerate([1, 1 + 2**-7, 1]):
        model.values[0].data.fill_(value)
        state = copy.deepcopy(swa.state_dict())
        swa = stoker.SWA(model, 0, 0.1)
        swa.load_state_dict(state)
        swa.update(epoch)
    assert swa.state_dict()["averages"]["values.0"].item() == pytest.approx(1 + 2**-7 / 3)
    model.values[0].data.zero_()
    swa.finalize()
    assert model.values[0] == 1


def test_bad_use_is_refused():
    with pytest.raises(ValueError, match="swa_lr must"):
        stoker.SWA(normed(), 0, -1)
    with pytest.raises(ValueError, match="averaged nothing"):
        stoker.SWA(normed(), 3, 0.1).finalize([])
    with pytest.raises(ValueError, match=r"the SWA state has no average for '0\.weight'"):
        started(normed()).load_state_dict(started(Weights(0.0)).state_dict())
    with pytest.raises(ValueError, match="run the model once first"):
        stoker.SWA(nn.LazyLinear(3), 0.75 * 20, 0.1)


def test_a_bf16_models_statistics_are_measured_in_fp32():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1)).bfloat16()
    nn.init.ones_(model[0].weight)
    swa = copy.deepcopy(started(model))
    swa.finalize([torch.full((2, 1), 1.0 + (batch >= 500)) for batch in range(1000)])
    assert_identical(swa.model[1].running_mean, torch.tensor([1.5], dtype=torch.bfloat16))
    assert swa.model[1].weight.dtype == torch.bfloat16
