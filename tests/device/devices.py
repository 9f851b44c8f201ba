import os
import sys
import textwrap
import warnings
from contextlib import contextmanager

import pytest
import torch
from support import run_python

import stoker

if not torch.accelerator.is_available():
    pytest.exit("these tests need a GPU, and torch finds none", returncode=1)

DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
IS_STAND_IN = DEVICE.type == "standin"
only_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="reads the stand-in's own counters")

CAPABILITY = (9, 0) if IS_STAND_IN else torch.cuda.get_device_capability()


def counters():
    return torch.ops.stand_in.counters()


def accelerate(model, optimizer, *, loader=None, **options):
    attached = {name: options.pop(name, None) for name in ("scheduler", "ema", "loss_scale")}
    return stoker.Accelerator(model, optimizer, loader, config(**options), **attached)


def config(**options):
    plain = stoker.AcceleratorConfig(dtype="fp32", verbose=False, tf32=False, compile=False)
    return plain.replace(**{"max_grad_norm": 1} | options)


@contextmanager
def driver(capability=90, kernels="right"):
    """Makes the stand-in another kind of GPU, or its kernels faulty."""
    if (capability, kernels) == (90, "right"):
        yield
        return
    torch.ops.stand_in.set_driver(capability, kernels)
    try:
        yield
    finally:
        torch.ops.stand_in.set_driver(90, "right")


@contextmanager
def waits():
    """Gives a list, which afterwards has an entry for each time that the host waited."""
    seen = []
    if IS_STAND_IN:
        before = counters()["waits"]
        yield seen
        seen += ["a wait"] * (counters()["waits"] - before)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
    seen += [
        f"{each.filename}:{each.lineno}"
        for each in caught
        if "called a synchronizing" in str(each.message)
    ]


@contextmanager
def no_waiting():
    """Fails if the host waits for all the work that it has given the device."""
    with waits() as seen:
        yield
    assert not seen


def in_new_process(source, **environment):
    """For what can be seen only once in a process. It has `torch`, `stoker` and `device`."""
    start = "import stand_in_gpu\n" * IS_STAND_IN + f"import stoker, torch\ndevice = '{DEVICE}'\n"
    path = os.pathsep.join(sys.path)
    result = run_python(start + textwrap.dedent(source), PYTHONPATH=path, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def on_cpu(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
