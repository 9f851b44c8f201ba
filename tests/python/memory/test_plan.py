import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from budgets import MIB, Run, adamw, blockless, convolutional, tall, texts, wide
from support import accelerate, assert_identical, classify, labelled, small_mlp
from torch import nn

import stoker

FP32 = stoker.AcceleratorConfig(dtype="fp32")


@pytest.fixture(autouse=True)
def _pool():
    accelerate(nn.Linear(1, 1))


def plan_of(model, batch, budget=None, optimizer=None, forward=classify, **options):
    optimizer = optimizer or adamw(model)
    return stoker.plan(model, optimizer, batch, forward, budget, FP32.replace(**options))


CASES = {
    "tall": (tall, lambda rows: texts(3, rows)),
    "wide": (wide, lambda rows: texts(3, rows, 8)),
    "convolutional": (convolutional, lambda rows: labelled(3, (rows, 3, 32, 32))),
    "blockless": (blockless, lambda rows: labelled(3, (rows * 256, 64))),
}


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize("case", CASES)
def test_the_predicted_peak_is_the_measured_one(case, rows):
    build, make_batches = CASES[case]
    batches = make_batches(rows)
    plan = plan_of(build(), batches[0])
    assert plan.peak_bytes == sum(plan.parts.values())
    roomy = Run(build(), batches, memory_budget="4GiB").peak
    assert plan.peak_bytes == pytest.approx(roomy, rel=0.03)
    # With no budget, a norm's activation and its gradient may never be written.
    assert Run(build(), batches).peak <= 1.03 * plan.peak_bytes


@pytest.mark.parametrize(
    "options",
    [
        {"grad_accum_steps": 2},
        {"dtype": "bf16"},
        {"gradient_checkpointing": True},
        {"kernels": False},
    ],
    ids=str,
)
def test_the_prediction_follows_the_config(options):
    batches = texts()
    plan = plan_of(tall(), batches[0], **options)
    assert plan.peak_bytes == pytest.approx(Run(tall(), batches, **options).peak, rel=0.05)
    assert plan.use_amp == ("dtype" in options)


@pytest.mark.parametrize(
    ("make_optimizer", "share"),
    [
        (lambda weights: torch.optim.SGD(weights, lr=0.1), 0),
        (lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9), 1),
        (lambda weights: torch.optim.Adam(weights, amsgrad=True), 3),
        (lambda weights: stoker.FusedAdamW(weights, state_bits=8), 0.52),
        (torch.optim.Adagrad, 1),
    ],
)
def test_the_optimizers_state_is_known_before_it_exists(make_optimizer, share):
    model = wide()
    plan = plan_of(model, texts(1, 2, 8)[0], optimizer=make_optimizer(model.parameters()))
    weights = stoker.estimate_model_memory(model)
    assert plan.parts["weights"] == weights
    assert plan.parts["optimizer"] == pytest.approx(share * weights, rel=0.03)


def test_a_guess_at_an_unknown_optimizer_is_named():
    model = small_mlp()
    plan = plan_of(model, labelled(1)[0], optimizer=torch.optim.NAdam(model.parameters()))
    assert "is taken to keep two" in plan.reason


def test_planning_needs_a_fraction_of_what_it_predicts():
    model, batch = tall(), texts(1, rows=8192)[0]
    before = stoker.pool_stats().live_bytes
    stoker.reset_pool_peak()
    plan = plan_of(model, batch)
    assert plan.peak_bytes > 8000 * MIB
    assert stoker.pool_stats().peak_bytes - before < plan.peak_bytes / 30


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.body = convolutional()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("hidden", torch.zeros(3), persistent=False)
        self.register_buffer("queue", torch.zeros(400_000))
        self.teachers = nn.ParameterList(torch.ones(3) for _ in range(2)).requires_grad_(False)
        self.is_ready = False

    def forward(self, x):
        self.calls = self.calls + 1
        self.hidden += 1
        self.teachers[0].data.mul_(0.5)
        self.teachers[1].data = self.teachers[1].data * 0.5
        self.is_ready = True
        x /= 2
        self.queue[:5] += 1
        return F.dropout(self.body(x), 0.1) * (1 + random.random() + np.random.rand())


@pytest.mark.parametrize("dtype", ["fp32", "p=bf16,c=bf16"])
@pytest.mark.parametrize("finds", [False, True])
def test_planning_leaves_no_trace(finds, dtype):
    model, other = Restless(), nn.Linear(5, 5)
    optimizer, told = adamw(model), []
    weights = list(model.parameters())
    weights[0].grad = torch.ones_like(weights[0])
    weights[1].register_post_accumulate_grad_hook(told.append)
    config, classes = FP32.replace(dtype=dtype), [type(each) for each in model.modules()]

    def forward(model, batch):
        return F.cross_entropy(other(model(batch[0]).float()), batch[1])

    def everything():
        streams = [torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1].tolist()]
        gradients = [each.grad for each in (*weights, *other.parameters())]
        return copy.deepcopy([weights, list(model.buffers()), gradients, streams, batch])

    batch = labelled(1, (8, 3, 16, 16))[0]
    before = everything()
    if finds:
        stoker.find_batch_size(
            model,
            lambda n: labelled(1, (n, 3, 16, 16))[0],
            forward_fn=forward,
            optimizer=optimizer,
            budget="12MiB",
            config=config,
        )
    else:
        stoker.plan(model, optimizer, batch, forward, config=config)
    assert_identical(everything(), before)
    assert [type(each) for each in model.modules()] == classes
    assert not optimizer.state
    assert not told
    assert not model.is_ready


def test_a_tighter_budget_takes_stronger_measures_and_says_why():
    batch = texts(1)[0]
    whole = plan_of(tall(), batch)
    assert plan_of(tall(), batch, whole.peak_bytes).peak_bytes == whole.peak_bytes
    plans = [plan_of(tall(), batch, int(whole.peak_bytes * share)) for share in (0.9, 0.6, 0.4)]
    assert [plan.recomputed_blocks for plan in plans] == sorted(
        {p.recomputed_blocks for p in plans}
    )
    for plan in plans:
        assert plan.gradient_checkpointing
        assert plan.peak_bytes <= plan.budget_bytes
        assert (plan.batch_size, plan.grad_accum_steps, plan.use_amp) == (16, 1, False)
        assert f"recomputes {plan.recomputed_blocks} of 6 blocks" in plan.reason
        assert "activations" in repr(plan)


def test_splitting_keeps_the_batch_and_never_touches_batch_norm():
    batch = texts(1, rows=18)[0]
    plan = plan_of(tall(), batch, "2MiB", split_batch=True)
    assert plan.batch_size * plan.grad_accum_steps == 18
    assert plan.grad_accum_steps > 1
    batch = labelled(1, (16, 3, 32, 32))[0]
    budget = plan_of(convolutional(), batch).peak_bytes * 3 // 4
    plan = plan_of(convolutional(), batch, budget, split_batch=True)
    assert plan.batch_size == 16
    assert "BatchNorm" in plan.reason


def test_a_forward_function_that_needs_the_whole_batch_is_measured_whole():
    model, (inputs, labels) = blockless(), labelled(1, (512, 64))[0]
    closed = plan_of(model, inputs, forward=lambda model, x: F.cross_entropy(model(x), labels))
    assert closed.peak_bytes == pytest.approx(plan_of(model, (inputs, labels)).peak_bytes, rel=0.01)


def test_a_derivative_that_refuses_zeros_is_measured_with_values():
    def forward(model, x):
        square = model(x).T @ model(x) + torch.eye(64)
        return Strict.apply(square).sum()

    batches = [torch.randn(4, 64) / 8 for _ in range(2)]
    plan = plan_of(nn.Linear(64, 64), batches[0], forward=forward)
    measured = Run(nn.Linear(64, 64), batches, forward).peak
    assert plan.peak_bytes == pytest.approx(measured, rel=0.03)


class Strict(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.exp())
        return x * 2

    @staticmethod
    def backward(context, gradient):
        assert context.saved_tensors[0].all()
        return gradient * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("6GiB", 6 * 2**30),
        (" 1.5 gb ", 1_500_000_000),
        ("512M", 512 * MIB),
        ("300_000_000", 300_000_000),
        ("2e8", 200_000_000),
        (2e8, 200_000_000),
        ("900mib", 900 * MIB),
    ],
)
def test_a_budget_as_people_write_it(text, expected):
    profile = stoker.detect_memory()
    whole = profile.container_limit_bytes or profile.ram_bytes
    assert plan_of(small_mlp(), labelled(1)[0], text).budget_bytes == min(expected, whole)
    assert plan_of(small_mlp(), labelled(1)[0], "25 %").budget_bytes == whole // 4


@pytest.mark.parametrize(
    "budget", ["", "lots", "6 GiBs", "1,5GB", "-1GB", "0%", "120%", "nan", "inf", 0, 0.8, -5, True]
)
def test_a_budget_that_makes_no_sense_is_refused_by_name(budget):
    with pytest.raises(ValueError, match=r"memory_budget must be .*'6GiB'"):
        stoker.AcceleratorConfig(memory_budget=budget)


def test_a_lazy_model_is_refused_and_stays_lazy():
    model = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="run the model once"):
        plan_of(model, labelled(1)[0])
    assert model.has_uninitialized_params()


def test_the_batch_size_that_is_found_survives_and_a_larger_one_would_not():
    def make(rows):
        return labelled(1, (rows, 64))[0]

    size = stoker.find_batch_size(
        blockless(), make, forward_fn=classify, budget="8MiB", config=FP32
    )
    run = Run(blockless(), [make(size)] * 100)
    assert run.peak <= 8 * MIB
    assert Run(blockless(), [make(size + size // 20)] * 2).peak > 8 * MIB


@pytest.mark.parametrize("rows", [1, 2, 37, 64])
def test_the_batch_size_never_exceeds_the_data_or_the_maximum(rows):
    data = torch.randn(rows, 12)
    assert stoker.find_batch_size(small_mlp(), lambda n: data[:n]) == rows
    assert (
        stoker.find_batch_size(small_mlp(), lambda n: torch.randn(n, 12), max_batch_size=rows)
        == rows
    )


def test_no_batch_size_fits():
    with pytest.raises(ValueError, match=r"even a batch of 1 needs '\d+KiB'"):
        stoker.find_batch_size(wide(), lambda n: texts(1, n)[0][0], budget="1MiB")


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_checkpointing": True}, {"dtype": "bf16"}, {"grad_accum_steps": 2}],
    ids=str,
)
@pytest.mark.parametrize(
    ("rows", "length", "width", "depth", "words"),
    [(16, 128, 64, 6, 100), (2, 16, 256, 3, 500), (8, 64, 96, 4, 4000)],
)
def test_the_formula_is_near_measured_transformers(rows, length, width, depth, words, options):
    layers = [Layer(width) for _ in range(depth)]
    model = nn.Sequential(
        nn.Embedding(words, width), *layers, nn.LayerNorm(width), nn.Linear(width, words)
    )
    ids = torch.randint(words, (rows, length))
    measured = Run(
        model,
        [[ids]] * 4,
        lambda m, b: F.cross_entropy(m(b[0]).flatten(0, 1), b[0].flatten()),
        **options,
    ).peak
    keywords = {"use_amp": True} if "dtype" in options else options
    size = stoker.estimate_model_memory(model)
    estimate = stoker.estimate_training_vram(
        size, rows, length, width, depth, vocab_size=words, **keywords
    )
    assert estimate == pytest.approx(measured, rel=0.15)


def test_the_formulas_plans():
    shape = {"max_len": 1024, "d_model": 768, "total_layers": 12}
    size = stoker.suggest_batch_size(500 * MIB, **shape, budget="16GiB")
    need = [stoker.estimate_training_vram(500 * MIB, n, **shape) for n in (size, size + 1)]
    assert need[0] <= 16 * 2**30 < need[1]
    profile = stoker.detect_memory()
    plans = [
        stoker.plan_training(profile, 500 * MIB, 24, **shape, budget=budget)
        for budget in ("80GiB", "6GiB", "2300MiB")
    ]
    assert [plan.batch_size * plan.grad_accum_steps for plan in plans] == [24] * 3
    assert [plan.grad_accum_steps > 1 for plan in plans] == [False, True, True]
    assert [plan.gradient_checkpointing for plan in plans] == [False, False, True]
    assert not any(plan.use_amp for plan in plans)
    with pytest.raises(ValueError, match="even a batch of 1 needs"):
        stoker.plan_training(profile, 500 * MIB, 24, **shape, budget="1GiB")
    with pytest.raises(ValueError, match="d_model must be"):
        stoker.estimate_training_vram(1, 1, 1, 0, 1)
