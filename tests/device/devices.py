import pytest
import torch

import stoker

DEVICE = torch.device(torch.accelerator.current_accelerator().type, 0)
IS_STAND_IN = DEVICE.type == "standin"
only_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="reads the stand-in's own counters")


def counters():
    return torch.ops.stand_in.counters()


def accelerate(model, optimizer, *, ema=None, loader=None, **options):
    config = stoker.AcceleratorConfig(dtype="fp32", verbose=False, tf32=False, compile=False)
    return stoker.Accelerator(model, optimizer, loader, config.replace(**options), ema=ema)


def on_cpu(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
