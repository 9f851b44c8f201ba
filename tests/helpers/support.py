"""Helpers that several test files share. Every comparison here fails on NaN."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stoker

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
BUILD = Path(os.environ.get("STOKER_BUILD", ROOT / "build"))


def accelerate(model, optimizer=None, *, loader=None, **options):
    """A quiet fp32 Accelerator on the CPU that does not clip; by default, SGD at rate 1."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
    attached = {name: options.pop(name, None) for name in ("scheduler", "ema", "loss_scale")}
    config = stoker.AcceleratorConfig(dtype="fp32", verbose=False, max_grad_norm=0).replace(
        **options
    )
    return stoker.Accelerator(model, optimizer, loader, config, device="cpu", **attached)


@contextmanager
def routed(*taken, **options):
    """Stoker's scope. Fails unless each op in `taken` ran Stoker's kernel and never torch's."""
    accelerator = accelerate(nn.Linear(1, 1), **options)
    with accelerator.scope():
        yield accelerator
    ops = accelerator.report().ops
    for op in taken:
        assert op in ops, ops
        assert ops[op].taken > 0, ops
        assert ops[op].declined == 0, ops


class Weights(nn.Module):
    """Bare parameters. With `dot` as the loss, a batch is their gradients."""

    def __init__(self, *values):
        super().__init__()
        self.values = nn.ParameterList(torch.as_tensor(value) for value in values)


def dot(model, gradients):
    pairs = zip(model.values, gradients, strict=True)
    return sum((weight * torch.as_tensor(gradient)).sum() for weight, gradient in pairs), 1


def small_mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(12, 33), nn.Tanh(), nn.Dropout(dropout), nn.Linear(33, 5))


def labelled(count, shape=(8, 12), classes=5):
    return [(torch.randn(shape), torch.randint(classes, shape[:1])) for _ in range(count)]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def snapshot(model):
    return [tensor.clone() for tensor in model.state_dict().values()]


def assert_identical(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def assert_near(ours, expected, tolerance, floor=0.0):
    """Every error is within `tolerance` of the largest expected element, or of `floor`."""
    assert ours.shape == expected.shape
    if expected.numel():
        limit = tolerance * max(expected.abs().max().item(), floor)
        torch.testing.assert_close(ours.double(), expected.double(), rtol=0, atol=limit)


def results_and_gradients(function, inputs, dtype, seed=1):
    """`function`'s output and its inputs' gradients, with floating inputs cast to `dtype`."""
    leaves = [
        tensor.detach().to(dtype).requires_grad_() if is_floating(tensor) else tensor
        for tensor in inputs  # In fp32, these keep their strides.
    ]
    output = function(*leaves)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
    wanted = [leaf for leaf in leaves if is_floating(leaf)]
    return [output.detach(), *torch.autograd.grad(output, wanted, upstream.to(dtype))]


def is_floating(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def assert_matches_float64(function, inputs, *taken, tolerance=2e-6, floor=0.0):
    """Forward and backward in Stoker's scope agree with plain torch in float64."""
    expected = results_and_gradients(function, inputs, torch.float64)
    with routed(*taken):
        ours = results_and_gradients(function, inputs, torch.float32)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, tolerance, floor)


def assert_same_specials(function, inputs, *taken):
    """NaN and infinity appear where plain torch puts them, and the other values agree."""
    expected = results_and_gradients(function, inputs, torch.float32)
    with routed(*taken):
        ours = results_and_gradients(function, inputs, torch.float32)
    torch.testing.assert_close(ours, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def scrambled(random, *shape):
    """Random values in a random layout: dimensions in any order, sometimes with gaps."""
    order = random.sample(range(len(shape)), len(shape))
    gap, step = random.choice([0, 0, 3]), random.choice([1, 1, 1, 2])
    sizes = [shape[dim] for dim in order]
    stored = torch.randn(*sizes[:-1], sizes[-1] * step + gap)[..., gap::step]
    return stored.permute([order.index(dim) for dim in range(len(shape))])


def run_python(source, *, python=sys.executable, cwd=None, **environment):
    """Runs `source` in a new process."""
    flags = ["-S"] if sys.flags.no_site else []  # Or `make sanitize` would get the ordinary build.
    return subprocess.run(
        [python, *flags, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def isolated(command, cwd, environment):
    """Runs `command` in a network namespace of its own, which reaches nothing."""
    isolate = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolate, "true"], check=False).returncode != 0:
        refuse = pytest.fail if os.environ.get("STOKER_REQUIRE_NAMESPACES") else pytest.skip
        refuse("this is only run in a network namespace, which is not allowed here")
    return subprocess.run(
        [*isolate, *command],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
