"""A huge but finite gradient is clipped before any optimizer takes a power of it."""

import pytest
import torch
from support import Weights, accelerate, dot


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "AdamW", "RMSprop", "SGD"])
@pytest.mark.parametrize("spike", [1e20, 1e36])
def test_the_steps_are_those_of_torch_on_the_clipped_gradient(name, spike):
    shapes = [(12, 20)] if name == "Muon" else [(12, 20), (7,)]
    model = Weights(*(torch.randn(shape) for shape in shapes))
    plain = [weight.detach().clone().requires_grad_() for weight in model.values]
    make = getattr(torch.optim, name)
    accelerator = accelerate(model, make(model.parameters(), lr=0.01), max_grad_norm=1.0)
    optimizer = make(plain, lr=0.01)
    for scale in (1, spike, 1):
        gradients = [torch.randn(shape) * scale for shape in shapes]
        accelerator.step(gradients, dot)
        norm = torch.cat([each.double().flatten() for each in gradients]).norm()
        for weight, gradient in zip(plain, gradients, strict=True):
            weight.grad = (gradient.double() / norm).float()
        optimizer.step()
    tolerance = 1e-3 if name == "Muon" else 1e-6  # Its direction is worked out in bf16.
    torch.testing.assert_close(list(model.values), plain, rtol=0, atol=tolerance)
