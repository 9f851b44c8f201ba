import warnings
from contextlib import contextmanager

import pytest
import torch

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
def no_waiting():
    """Fails if the host waits for all the work that it has given the device."""
    if IS_STAND_IN:
        before = counters()["waits"]
        yield
        assert counters()["waits"] == before
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_cpu(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
