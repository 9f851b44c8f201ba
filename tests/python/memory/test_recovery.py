import pytest
import torch
import torch.nn.functional as F
from budgets import MIB, Run, convolutional, tall, texts, wide
from support import accelerate, assert_identical, classify, labelled

import stoker

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("window", [1, 3])
def test_a_longer_batch_is_planned_for_and_changes_no_bit(window):
    batches = [*texts(4, length=16), *texts(1, length=64), *texts(1, length=32)]
    options = {"grad_accum_steps": window, "ema": True}
    run = Run(tall(), batches, memory_budget="20MiB", **options)
    assert_identical(run.results(), Run(tall(), batches, **options).results())
    assert "out of memory once" in run.accelerator.report()
    assert run.plan.gradient_checkpointing


class Failing:
    """Runs out of memory in given calls, once a given layer's output is made or differentiated."""

    def __init__(self, calls, layer, in_backward, error=torch.OutOfMemoryError):
        self.calls, self.layer, self.in_backward, self.error = calls, layer, in_backward, error
        self.count = 0

    def __call__(self, model, batch):
        def fail(*_):
            raise self.error("no room")

        def hook(_module, _inputs, output):
            output.register_hook(fail) if self.in_backward else fail()

        self.count += 1
        if self.count not in self.calls:
            return classify(model, batch)
        with model.get_submodule(self.layer).register_forward_hook(hook):
            return classify(model, batch)


@pytest.mark.parametrize("calls", [{2}, {3}, {4}, {4, 6}], ids=str)
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("build", "batches", "layer", "budget"),
    [
        (convolutional, labelled(6, (16, 3, 32, 32)), "3", "1GiB"),
        (tall, texts(6), "blocks.2", "1GiB"),
        (wide, texts(6, 2, 8), "blocks.2", "8MiB"),
    ],
)
def test_nothing_is_lost_or_counted_twice(build, batches, layer, budget, in_backward, calls):
    failing = Failing(calls, layer, in_backward)
    run = Run(build(), batches, failing, grad_accum_steps=3, memory_budget=budget)
    assert_identical(run.results(), Run(build(), batches, grad_accum_steps=3).results())
    count = "once" if len(calls) == 1 else f"{len(calls)} times"
    assert f"out of memory {count}." in run.accelerator.report()
    assert run.accelerator.updates == 2


def test_a_batch_that_fails_in_backward_may_go_on_in_pieces():
    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            torch.empty(len(gradient) * gradient.shape[1] ** 2 * 200)
            return gradient

    def forward(model, batch):
        x = model.blocks[1](Greedy.apply(model.blocks[0](model.words(batch[0]))))
        return F.cross_entropy(model.head(x).transpose(1, 2), batch[1])

    def train(**options):
        def sgd(model):
            return torch.optim.SGD(model.parameters(), lr=0.1)

        batches = [*texts(1, length=8), *texts(1, length=48)]
        return Run(tall(dropout=0.0), batches, forward, sgd, grad_accum_steps=2, **options)

    run = train(memory_budget="20MiB", split_batch=True)
    assert run.plan.batch_size < 16
    torch.testing.assert_close(run.results()[:2], train().results()[:2], rtol=1e-5, atol=1e-6)


def test_a_batch_that_cannot_fit_says_what_would_and_training_can_go_on():
    run = Run(tall(), texts(2), memory_budget="12MiB")
    with pytest.raises(torch.OutOfMemoryError, match=r"smallest that would do is '\d+[KM]iB'"):
        run.accelerator.step(texts(1, length=256)[0], classify)
    run.accelerator.step(texts(1)[0], classify)
    assert run.accelerator.updates == 3
    assert run.accelerator.plan.peak_bytes <= 12 * MIB


def test_a_shortage_that_never_ends_is_raised_in_the_end():
    failing = Failing(range(2, 1000, 2), "blocks.2", in_backward=False)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        Run(tall(), texts(1), failing, memory_budget="1GiB")
    assert failing.count < 40


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("calls", [{1, 2}, {2}], ids=str)
def test_other_errors_pass_through(calls, in_backward, error):
    accelerator = accelerate(tall(), memory_budget="100MiB")
    before = stoker.pool_stats().live_bytes
    with pytest.raises(error):
        accelerator.step(texts(1)[0], Failing(calls, "blocks.2", in_backward, error))
    assert all(weight.grad is None for weight in accelerator.model.parameters())
    accelerator.step(texts(1)[0], classify)
    assert accelerator.updates == 1
    assert stoker.pool_stats().live_bytes - before < 4 * MIB
