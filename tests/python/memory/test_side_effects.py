"""Measuring, repeating and recomputing a pass leave what one plain pass leaves, and no more."""

import copy
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
from support import accelerate, assert_identical
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import stoker


def plain_step(model, batch, forward):
    forward(model, batch).backward()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                weight -= weight.grad
            weight.grad = None


def stepper(model, **options):
    """Without options, plain PyTorch. With them, torch's own kernels, for the same bits."""
    if not options:
        return lambda batch, forward: plain_step(model, batch, forward)
    return accelerate(model, kernels=False, **options).step


def mean_square(model, batch):
    return model(batch).square().mean()


class Counter(nn.Module):
    """Kept as torchmetrics keeps a metric: outside the buffers, and never through `forward`."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.total = 0, [], torch.zeros(())

    def update(self, value):
        self.calls += 1
        self.seen.append(value.detach())
        self.total = self.total + value.detach()


class World:
    """All that a forward function may change beside its model."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Linear(8, 8))
        self.other = nn.Sequential(
            nn.LazyLinear(8),
            nn.LazyBatchNorm1d(),
            parametrizations.spectral_norm(nn.Linear(8, 8)),
        )
        self.counter, self.bank = Counter(), torch.zeros(4, 8)
        self.noise = torch.Generator().manual_seed(1)
        self.numpy, self.python = np.random.default_rng(2), random.Random(3)
        self.failures = iter([])

    def forward(self, model, batch):
        inputs = batch.pop("inputs").mul_(2) + torch.rand(8, generator=self.noise)
        outputs = model(self.other(inputs)) * self.numpy.uniform(1, 2) * self.python.uniform(1, 2)
        self.bank[1] += outputs.detach().mean(0)
        self.counter.update(loss := (outputs - self.bank[1].clone()).square().mean() / 100)
        if next(self.failures, False):
            raise torch.OutOfMemoryError("no room")
        return loss

    def state(self):
        counted = [self.counter.calls, self.counter.seen, self.counter.total]
        streams = [self.noise.get_state(), self.numpy.random(), self.python.random(), torch.rand(1)]
        return [self.model.state_dict(), self.other.state_dict(), self.bank, counted, streams]


@pytest.mark.parametrize("failures", [[], [False, True], [False, False, True]], ids=str)
def test_a_budget_leaves_other_networks_tensors_and_generators_as_a_plain_loop_does(failures):
    def train(failures, **options):
        world = World()
        world.failures, step = iter(failures), stepper(world.model, **options)
        for _ in range(3):
            step({"inputs": torch.randn(16, 8)}, world.forward)
        assert list(world.failures) == []
        return world.state()

    torch.testing.assert_close(train(failures, memory_budget="1GiB"), train([]))


def test_an_update_within_the_forward_function_is_made_once():
    def train(**options):
        torch.manual_seed(0)
        model, critic = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        optimizer = torch.optim.Adam(critic.parameters(), foreach=True)

        def forward(model, batch):
            optimizer.zero_grad()
            mean_square(critic, model(batch).detach()).backward()
            optimizer.step()
            return mean_square(critic, model(batch))

        stepper(model, **options)(torch.randn(64, 64), forward)
        return [model.state_dict(), critic.state_dict(), optimizer.state_dict()["state"]]

    torch.testing.assert_close(train(memory_budget="1GiB"), train())


def test_a_plan_leaves_another_network_lazy_and_a_new_cache_filled():
    world, cache = World(), {}

    def forward(model, batch):
        if not cache:
            cache["table"] = torch.zeros(8)
            cache["table"][::2] = 1
        return world.forward(model, batch) * cache["table"].sum()

    optimizer = torch.optim.SGD(world.model.parameters())
    stoker.plan(world.model, optimizer, {"inputs": torch.ones(16, 8)}, forward)
    assert type(world.other[0]) is nn.LazyLinear
    assert world.other[1].has_uninitialized_params()
    assert world.counter.seen == []
    assert cache["table"].tolist() == [1, 0] * 4


def test_no_hook_sees_a_measuring_pass_and_no_attribute_keeps_it():
    def train(**options):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), []
        model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        model[2].register_full_backward_hook(lambda _, into, _out: seen.append(into[0].clone()))

        def forward(model, batch):
            weight = model[0].weight
            weight.uses = getattr(weight, "uses", 0) + 1
            hidden = model[0](batch)
            hidden.register_hook(lambda gradient: seen.append(gradient.clone()))
            return mean_square(model[1:], hidden)

        stepper(model, **options)(torch.randn(64, 64), forward)
        return seen, model[0].weight.uses

    torch.testing.assert_close(train(memory_budget="1GiB"), train())


def test_opacus_trains_under_a_budget_as_it_does_alone():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def train(has_budget):
        torch.manual_seed(0)
        model = GradSampleModule(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)))
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DPOptimizer(inner, noise_multiplier=0.5, max_grad_norm=1, expected_batch_size=4)
        accelerator = has_budget and accelerate(model, optimizer, memory_budget="1GiB")
        for batch in torch.randn(2, 4, 8).requires_grad_():
            if accelerator:
                accelerator.step(batch, mean_square)
            else:
                mean_square(model, batch).backward()
                optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False))


class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.layer, self.shared = nn.Linear(16, 16), shared

    def forward(self, x):
        return self.layer(x).tanh()

    def state(self):
        return []


class Slopes(Block):
    def forward(self, x):
        return nn.functional.rrelu(self.layer(x), 0.1, 0.9, training=True)


class Draws(Block):
    def __init__(self, shared):
        super().__init__(shared)
        self.numpy, self.python = np.random.default_rng(2), random.Random(3)

    def forward(self, x):
        noise = torch.rand(x.shape, generator=self.shared["generator"])
        return (self.layer(x) * noise * self.numpy.random() * self.python.random()).tanh()

    def state(self):
        return [self.numpy.random(), self.python.random()]


class Codebook(Block):
    def __init__(self, shared):
        super().__init__(shared)
        self.register_buffer("codes", torch.ones(20_000, 16))

    def forward(self, x):
        y = (self.layer(x) * self.codes[0].clone() * self.shared["tensor"].clone()).tanh()
        self.codes.mul_(0.9)
        self.shared["tensor"][:8] += 0.1
        return y


class Scheduled(Block):
    def __init__(self, shared):
        super().__init__(shared)
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(x.detach().mean())
        return (self.layer(x) * len(self.history) / (1 + self.calls) * self.training).tanh()

    def state(self):
        return [self.calls, self.history]


class Lazy(Block):
    def __init__(self, shared):
        super().__init__(shared)
        self.layer = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.RReLU())


@pytest.mark.parametrize("kind", [Slopes, Draws, Codebook, Scheduled, Lazy])
def test_a_block_is_recomputed_as_it_first_ran_and_takes_effect_once(kind):
    def forward(model, batch):
        loss = mean_square(model, batch)
        model.eval().requires_grad_(False)  # Backward must not notice either.
        model.requires_grad_(True)
        return loss

    def train(**options):
        torch.manual_seed(0)
        shared = {"generator": torch.Generator().manual_seed(1), "tensor": torch.ones(16)}
        blocks = [kind(shared) for _ in range(3)]
        model = nn.Sequential(*blocks, blocks[0])
        step = stepper(model, **options)
        for _ in range(2):
            model.train()
            step(torch.randn(32, 16), forward)
        rest = [shared["tensor"], shared["generator"].get_state(), torch.rand(1)]
        return [model.state_dict(), [block.state() for block in blocks], rest]

    torch.testing.assert_close(train(gradient_checkpointing=True), train())


def test_a_list_that_grows_after_a_block_has_read_it_is_replayed_as_it_was():
    class Joining(Block):
        def forward(self, features):
            return super().forward(sum(features))

    def forward(model, batch):
        features = [batch]
        for block in model:
            features.append(block(features))
        return features[-1].square().mean()

    def train(**options):
        torch.manual_seed(0)
        model = nn.ModuleList(Joining(None) for _ in range(3))
        stepper(model, **options)(torch.randn(4, 16), forward)
        return model.state_dict()

    torch.testing.assert_close(train(gradient_checkpointing=True), train())


def test_what_cannot_be_recomputed_is_refused_by_name():
    class Offset(Block):
        def forward(self, x):
            return super().forward(x + self.shared)

    def forward(model, batch):
        loss = mean_square(model, batch)
        offset.add_(1)
        return loss

    offset = torch.zeros(16)
    step = stepper(nn.Sequential(Offset(offset), Offset(offset)), gradient_checkpointing=True)
    with pytest.raises(RuntimeError, match=r"shape \[16\] that a recomputed block reads"):
        step(torch.ones(4, 16), forward)
    with pytest.raises(ValueError, match="Sequential changes its input in place"):
        stepper(pre_activated(), gradient_checkpointing=True)(torch.ones(4, 64), mean_square)


def pre_activated():
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        for _ in range(6)
    ]
    return nn.Sequential(nn.Linear(64, 64), *stages)


def test_a_budget_offloads_where_blocks_change_their_inputs():
    plain, model, batch = pre_activated(), pre_activated(), torch.randn(1024, 64)
    plain_step(plain, batch, mean_square)
    accelerator = accelerate(model, memory_budget="9MiB")
    accelerator.step(batch, mean_square)
    assert (accelerator.plan.recomputed_blocks, accelerator.plan.offload_activations) == (0, True)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("options", [{"gradient_checkpointing": True}, {"memory_budget": "1GiB"}])
def test_a_model_keeps_its_classes_and_attributes_and_its_copies_need_no_stoker(options):
    model = nn.Sequential(Block(None), Block(None))
    before = [(type(each), set(vars(each))) for each in model.modules()]
    subclasses, signature = Block.__subclasses__(), inspect.signature(model[0].forward)
    accelerator = accelerate(model, **options)
    accelerator.step(torch.ones(4, 16), mean_square)
    with accelerator.scope():
        assert inspect.signature(model[0].forward) == signature
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in (model, *copies):
        assert [(type(module), set(vars(module))) for module in each.modules()] == before
    assert Block.__subclasses__() == subclasses
    assert b"stoker" not in pickle.dumps(model)


def test_the_users_own_checkpoint_may_run_a_block_again_after_the_scope():
    def forward(model, batch):
        return checkpoint(model, batch, use_reentrant=False).square().mean()

    plain = nn.Sequential(Block(None), Block(None))
    model = copy.deepcopy(plain)
    with accelerate(model, gradient_checkpointing=True, kernels=False).scope():
        loss = forward(model, torch.ones(4, 16))
    loss.backward()
    forward(plain, torch.ones(4, 16)).backward()
    assert_identical([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_lazy_and_parametrised_layers_stay_recomputed_as_their_classes_change():
    model = nn.Sequential(nn.LazyLinear(8), parametrizations.weight_norm(nn.Linear(8, 8)))
    stoker.apply_activation_checkpointing(model, nn.Linear)
    model(torch.ones(4, 8)).sum().backward()
    parametrize.remove_parametrizations(model[1], "weight")
    assert [type(layer).__name__ for layer in model] == ["Linear", "Linear"]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(torch.ones(4, 8, requires_grad=True)).sum().backward()
    assert [tuple(each.shape) for each in saved if each.numel()] == [(4, 8), (4, 8)]


def test_a_batch_is_not_split_through_another_networks_batch_norm():
    model, critic, batch = pre_activated(), nn.BatchNorm1d(64), torch.randn(1024, 64)
    config = stoker.AcceleratorConfig(dtype="fp32", split_batch=True)

    def plan(forward):
        optimizer = torch.optim.SGD(model.parameters())
        return stoker.plan(model, optimizer, batch, forward, "9MiB", config)

    assert plan(mean_square).batch_size < 1024
    whole = plan(lambda model, batch: mean_square(critic, model(batch)))
    assert (whole.batch_size, "BatchNorm" in whole.reason) == (1024, True)
