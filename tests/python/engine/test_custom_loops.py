"""Loops and objects that users bring from plain PyTorch and from other libraries."""

import copy
import gc

import pytest
import torch
from support import Weights, accelerate, assert_identical, classify, dot, labelled, small_mlp
from torch import nn

import stoker


class ThroughData(torch.optim.Optimizer):
    """As a wrapper, it has no hooks, and its step leaves the weights' versions as they are."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})
        del self._optimizer_step_pre_hooks

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad

    step.hooked = True


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stoker.Lion, ThroughData])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_accelerates_loop_is_refused(kind, accumulation):
    optimizer = kind((model := small_mlp()).parameters())
    accelerator = accelerate(model, optimizer, grad_accum_steps=accumulation)

    def loop():
        for batch in labelled(4):
            accelerator.backward(classify(model, batch))
            optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(RuntimeError, match=r"accelerator\.update\(\) in place of optimizer\.step"):
        loop()


def test_a_plain_loop_may_not_leave_a_schedule_standing_still():
    optimizer = torch.optim.SGD((model := Weights(0.0)).parameters(), 1)
    accelerator = accelerate(
        model, optimizer, scheduler=torch.optim.lr_scheduler.LinearLR(optimizer)
    )
    model.values[0].backward()
    with pytest.raises(RuntimeError, match=r"update\(\)"):
        optimizer.step()
    assert model.values[0] == 0
    del accelerator
    gc.collect()
    optimizer.step()
    assert model.values[0] < 0
    assert not optimizer._optimizer_step_pre_hooks


def test_a_step_left_over_is_harmless_after_an_update_and_refused_within_a_window():
    accelerator = accelerate(model := Weights(0.0), grad_accum_steps=2)
    accelerator.step([1.0], dot)
    with pytest.raises(RuntimeError, match=r"update\(\)"):
        accelerator.optimizer.step()
    accelerator.step([3.0], dot)
    accelerator.optimizer.step()
    accelerator.update()
    assert model.values[0] == -2


def test_a_plain_backward_pass_is_refused():
    accelerator = accelerate(model := Weights(0.0))
    model.values[0].backward()
    with pytest.raises(RuntimeError, match=r"accelerator\.backward\(loss\) in place"):
        accelerator.update()


def test_zeroing_in_place_within_a_window_is_refused():
    accelerator = accelerate(model := Weights(0.0), grad_accum_steps=2)
    accelerator.step([1.0], dot)
    accelerator.optimizer.zero_grad(set_to_none=False)
    with pytest.raises(RuntimeError, match="set_to_none=False"):
        accelerator.step([1.0], dot)
    for _ in range(2):
        accelerator.step([5.0], dot)
    assert model.values[0] == -5


@pytest.mark.parametrize("scaled", ["neither", "first", "both"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_two_optimizers_train_on_one_loss(accumulation, scaled):
    model = small_mlp()
    plain = copy.deepcopy(model)
    first, second = (
        accelerate(
            model,
            torch.optim.SGD(layer.parameters(), 0.5),
            grad_accum_steps=accumulation,
            loss_scale=stoker.LossScaleConfig(initial_scale=scale) if scaled in when else None,
        )
        for layer, scale, when in [(model[0], 64, ("first", "both")), (model[3], 8, ("both",))]
    )
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for inputs, labels in labelled(3):
        sizes = [8] if accumulation == 1 else [6, 2]
        for batch in zip(inputs.split(sizes), labels.split(sizes), strict=True):
            first.step(batch, classify)
            second.update()
        optimizer.zero_grad()
        classify(plain, (inputs, labels)).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_discriminator_is_not_updated_on_its_generators_loss():
    model = Weights(0.0, 0.0)
    generator, critic = (accelerate(model, torch.optim.SGD([each], 1)) for each in model.values)
    critic.step([1.0, 1.0], dot)
    generator.step([1.0, 1.0], dot)
    with pytest.raises(RuntimeError, match="follows another Accelerator's backward"):
        critic.update()
    assert [each.item() for each in model.values] == [-1, -1]


@pytest.mark.filterwarnings("ignore:Stoker skipped")
def test_an_overflow_does_not_reach_another_optimizer():
    model = Weights(0.0, 0.0)
    scale = stoker.LossScaleConfig(initial_scale=2.0**40)
    accelerator = accelerate(model, torch.optim.SGD([model.values[0]]), loss_scale=scale)
    accelerator.step([1e30, 1e30], dot)
    assert (accelerator.skipped, model.values[1].grad) == (1, None)


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Secure RNG")
@pytest.mark.parametrize("options", [{}, {"memory_budget": "64MiB"}], ids=str)
def test_a_private_optimizer_is_cleared_and_adds_noise_to_an_empty_batch(options):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def run(make_step):
        torch.manual_seed(0)
        model = GradSampleModule(small_mlp())
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DPOptimizer(inner, noise_multiplier=1, max_grad_norm=1, expected_batch_size=4)
        step = make_step(model, optimizer)
        for batch in [labelled(1, (rows, 12))[0] for rows in (4, 0, 7)]:
            step(batch)
        return model.state_dict()

    def plain(model, optimizer):
        return lambda b: (classify(model, b).backward(), optimizer.step(), optimizer.zero_grad())

    def ours(model, optimizer):
        accelerator = accelerate(model, optimizer, **options)
        return lambda batch: accelerator.step(batch, classify)

    torch.testing.assert_close(run(ours), run(plain))


class Remembering(nn.Module):
    """Changes buffers in every way: in place, through `data`, by replacing one, and a large one."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(12, 5), nn.BatchNorm1d(5)
        for name, size in [("through_data", 1), ("replaced", 1), ("large", 2**17)]:
            self.register_buffer(name, torch.zeros(size))

    def forward(self, x):
        self.through_data.data += x.mean()
        self.replaced = self.replaced + x.mean()
        self.large[-1] += x.mean()
        return self.norm(self.layer(x))


def by_step(accelerator, batch):
    accelerator.step(batch, classify)


def by_halves(accelerator, batch):
    with accelerator.scope():
        output = accelerator.model(batch[0])
    with accelerator.scope():
        loss = nn.functional.cross_entropy(output, batch[1])
    accelerator.backward(loss)
    accelerator.update()


@pytest.mark.filterwarnings("ignore:Stoker skipped")
@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("train", [by_step, by_halves])
def test_a_skipped_window_leaves_nothing_in_the_buffers(train, reloads):
    accelerator = accelerate(model := Remembering(), grad_accum_steps=2)
    batches = labelled(4)
    batches[2][0][0, 0] = torch.nan
    for batch in batches[:2]:
        train(accelerator, batch)
    before = copy.deepcopy(model.state_dict())
    train(accelerator, batches[2])
    if reloads:
        state = copy.deepcopy(accelerator.state_dict())
        accelerator = accelerate(model := Remembering(), grad_accum_steps=2)
        accelerator.load_state_dict(state)
    train(accelerator, batches[3])
    assert accelerator.skipped == 1
    assert_identical(model.state_dict(), before)


def test_a_discarded_window_leaves_nothing_in_the_buffers():
    accelerator = accelerate(model := Remembering(), grad_accum_steps=2)
    before = copy.deepcopy(model.state_dict())
    accelerator.step(labelled(1)[0], classify)

    def fails_in_backward(model, batch):
        loss = classify(model, batch)
        loss.register_hook(lambda _: 1 / 0)
        return loss

    with pytest.raises(ZeroDivisionError):
        accelerator.step(labelled(1)[0], fails_in_backward)
    assert_identical(model.state_dict(), before)
