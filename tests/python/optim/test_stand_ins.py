"""torch's own optimizers and clipping, after `stoker.enable()`."""

import copy
import gc
import math
import random
import sys
import weakref

import pytest
import torch
from support import accelerate, assert_identical, assert_near, classify, labelled, small_mlp
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_
from torch.utils.flop_counter import FlopCounterMode

import stoker

OPTIONS = {
    optim.AdamW: {"amsgrad": [False, True], "weight_decay": [0, 0.1], "fused": [None, True]},
    optim.Adam: {"betas": [(0.9, 0.999), (0.5, 0.9)], "weight_decay": [0, 0.1], "foreach": [True]},
    optim.SGD: {"momentum": [0, 0.9], "dampening": [0, 0.3], "weight_decay": [0, 0.1]},
    optim.RMSprop: {"momentum": [0, 0.9], "centered": [False, True], "alpha": [0.99, 0.8]},
    optim.Adafactor: {"eps": [(None, 1e-3), (1e-4, 0.5)], "d": [1.0, 2.0]},
}


def weights(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def give_gradients(parameters, seed):
    for parameter, values in zip(parameters, weights(*(p.shape for p in parameters)), strict=True):
        parameter.grad = (values.detach() * (1 + seed) + 0.3 * seed).sin().to(parameter.dtype)


def stepped(make, steps=4, shapes=((7, 33), (33,), (2, 3, 5)), dtype=torch.float32):
    parameters = weights(*shapes, dtype=dtype)
    optimizer = make(parameters)
    for step in range(steps):
        give_gradients(parameters[: len(parameters) - step % 2], step)
        optimizer.step()
        optimizer.zero_grad()
    return parameters, optimizer.state_dict()


def both(run):
    expected = run()
    with stoker.enable() as enabled:
        return run(), expected, enabled.report()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", OPTIONS)
def test_each_rule_leaves_the_weights_and_state_that_torch_would(kind, seed):
    choose = random.Random(seed).choice
    options = {name: choose(values) for name, values in OPTIONS[kind].items()}
    options |= {"lr": 0.01, "maximize": choose([False, True])}

    def make(parameters):
        return kind([{"params": parameters[:1], "lr": 0.03}, {"params": parameters[1:]}], **options)

    ours, expected, report = both(lambda: stepped(make))
    torch.testing.assert_close(ours[0], expected[0], rtol=2e-6, atol=2e-6)
    torch.testing.assert_close(ours[1]["state"], expected[1]["state"], rtol=1e-5, atol=2e-6)
    assert ours[1]["param_groups"] == expected[1]["param_groups"]
    assert report.features["optimizer"] == "fused"


def test_muon_is_fused_too():
    ours, expected, report = both(lambda: stepped(optim.Muon, shapes=((16, 33), (40, 8))))
    # Its iterations are in bf16, so the steps agree only that far.
    torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=1e-4)
    assert report.features["optimizer"] == "fused"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_types_keep_torchs_bits(dtype):
    ours, expected, report = both(lambda: stepped(optim.AdamW, dtype=dtype))
    assert_identical(ours[0], expected[0])
    assert "torch's own, for tensors that are not dense fp32" in report.features["optimizer"]


def test_what_was_built_before_keeps_its_closure_hooks_schedule_and_subclass():
    class Decaying(optim.Adam):
        def step(self, closure=None):
            self.param_groups[0]["eps"] *= 2
            return super().step(closure)

    def build():
        (weight,) = weights((50,))
        optimizer, calls = Decaying([weight], lr=torch.tensor(0.1)), []
        optimizer.register_step_post_hook(lambda *_: calls.append(weight.detach().clone()))
        return weight, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.5), calls

    def train(weight, optimizer, scheduler, calls):
        def closure():
            optimizer.zero_grad()
            (loss := weight.square().sum()).backward()
            return loss.detach()

        for _ in range(3):
            calls.append(optimizer.step(closure))
            scheduler.step()
        return calls

    expected, built = train(*build()), build()
    with stoker.enable() as enabled:
        torch.testing.assert_close(train(*built), expected, rtol=2e-6, atol=2e-6)
    assert enabled.report().ops["optimizer_step"].taken == 3


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_and_skips_as_before(fused):
    def run():
        (weight,) = weights((50,))
        optimizer = optim.AdamW([weight], fused=fused)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for factor in (1.0, math.inf, 2.0, 3.0):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight, optimizer.state[weight], scaler.get_scale()

    ours, expected, report = both(run)
    torch.testing.assert_close(ours, expected, rtol=2e-6, atol=2e-6)
    assert ("GradScaler" in report.features["optimizer"]) == fused


def test_state_in_another_layout_or_in_shared_memory_stays_where_it_is():
    (weight,) = weights((6, 5))
    optimizer = optim.Adam([weight])
    give_gradients([weight], 0)
    optimizer.step()
    state = optimizer.state[weight]
    shared = state["exp_avg"].share_memory_()
    with stoker.enable() as enabled:
        optimizer.step()
        state["exp_avg_sq"] = turned = state["exp_avg_sq"].T.contiguous().T
        before = turned.clone()
        optimizer.step()
    assert state["exp_avg"] is shared
    assert shared.is_shared()
    assert (turned != before).all()
    assert enabled.report().ops["optimizer_step"][:2] == (1, 1)


@pytest.mark.parametrize(
    ("max_norm", "norm_type", "poison"),
    [
        *[(limit, 2, None) for limit in (0.5, 1e9, math.inf, 0)],
        *[(1, kind, None) for kind in (1, "inf")],
        *[(1, 2, value) for value in (math.nan, math.inf, 1e30)],
    ],
)
def test_clipping_gives_torchs_norm_and_gradients(max_norm, norm_type, poison):
    def run():
        parameters = weights((7, 33), (33,), (), (4,))
        give_gradients(parameters[:3], 1)
        if poison is not None:
            parameters[1].grad[5] = poison
        norm = clip_grad_norm_(iter(parameters), max_norm, norm_type)
        return norm, [each.grad for each in parameters[:3]]

    ours, expected, report = both(run)
    torch.testing.assert_close(ours, expected, rtol=2e-6, atol=0, equal_nan=poison is not None)
    assert (report.features["clipping"] == "fused") == (norm_type == 2 and poison is None)


def test_clipping_still_raises_if_asked():
    (weight,) = weights((5,))
    weight.grad = torch.full((5,), math.nan)
    with stoker.enable(), pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(weight, 1, error_if_nonfinite=True)


@pytest.mark.parametrize("habit", ["usual", "zeros", "writes", "keeps", "accumulates", "adagrad"])
def test_a_large_table_trains_as_in_torch_whatever_the_loop_does_to_its_gradient(habit):
    def run():
        torch.manual_seed(0)
        table, kept = nn.Embedding(5000, 64), []
        optimizer = (optim.Adagrad if habit == "adagrad" else optim.AdamW)(table.parameters())
        for step in range(7):
            for _ in range(2 if habit == "accumulates" else 1):
                table(torch.randint(5000, (40,))).sin().sum().backward()
            if habit == "writes" and step > 0:
                table.weight.grad[step] += 1
            clip_grad_norm_(table.parameters(), 5)
            kept.append(table.weight.grad if habit == "keeps" else table.weight.grad.clone())
            optimizer.step()
            optimizer.zero_grad(set_to_none=habit != "zeros")
        return [table.weight, *kept]

    ours, expected, report = both(run)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, 1e-5)
    assert report.work["embedding_rows"] > 0


def test_nothing_holds_on_to_a_table():
    with stoker.enable():
        table = nn.Embedding(5000, 64)
        table(torch.arange(4)).sum().backward()
        table.weight.grad = None
        torch.utils.swap_tensors(table.weight, nn.Parameter(torch.zeros(5000, 64)))
        alive = weakref.ref(table.weight)
        del table
        gc.collect()
        assert alive() is None


def test_a_dispatch_mode_sees_torchs_step():
    with stoker.enable() as enabled, FlopCounterMode(display=False):
        stepped(optim.AdamW)
    assert "optimizer_step" not in enabled.report().ops


def test_an_accelerator_that_asks_for_torchs_step_gets_it():
    def run(model):
        accelerator = accelerate(model, optim.AdamW(model.parameters()), fused_optimizer=False)
        accelerator.step(batch, classify)
        return model.state_dict()

    model, (batch,) = small_mlp(), labelled(1)
    assert_identical(*both(lambda: run(copy.deepcopy(model)))[:2])


def test_disabling_gives_torch_its_functions_back():
    names = vars(sys.modules["torch.optim.adam"])
    own = names["adam"]
    with stoker.enable():
        assert names["adam"] is not own
    assert names["adam"] is own
