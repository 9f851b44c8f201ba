"""8-bit state and 16-bit weights. A gapped or transposed weight takes torch's ops, as on a GPU."""

import copy

import pytest
import torch
from support import Weights, accelerate, assert_identical, dot, snapshot

import stoker

each_path = pytest.mark.parametrize("by_torch", [False, True])


def weight_of(values, by_torch):
    if not by_torch:
        return Weights(values)
    return Weights(torch.stack([values, values], -1)[..., 0])


def decoded(packed, signed, size):
    """The documented layout, read by arithmetic and not by shifting bits."""
    codes, bases = packed[:, :256].double(), packed[:, 256] + 256 * packed[:, 257].double()
    sizes = codes % 128 if signed else codes
    level = sizes + bases[:, None]
    values = 2 ** (level.div(8).floor() - 127) * (1 + level % 8 / 8)
    if signed:
        values = values * (sizes > 0) * torch.where(codes > 127, -1, 1)
    return values.flatten()[:size]


@each_path
def test_packed_state_is_within_a_step_of_the_moments_and_unbiased(by_torch, variant):
    size = 50_003
    model = weight_of(torch.zeros(size), by_torch)
    weight = model.values[0]
    weight.grad = (torch.rand(size) + 0.01) * torch.randn(size).sign() * 1e-3
    optimizer = stoker.FusedAdamW(model.parameters(), state_bits=8)
    optimizer.step()
    moments = {"exp_avg": 0.1 * weight.grad, "exp_avg_sq": 0.001 * weight.grad.square()}
    for name, exact in moments.items():
        error = decoded(optimizer.state[weight][name], name == "exp_avg", size) / exact - 1
        assert error.abs().max() < 1 / 8
        assert error.mean().abs() < 1e-3
    torch.testing.assert_close(weight, -1e-3 * weight.grad / (weight.grad.abs() + 1e-8))


@each_path
@pytest.mark.parametrize("amsgrad", [False, True])
def test_8_bit_adamw_tracks_torchs_over_many_steps_and_scales(by_torch, amsgrad):
    scales = 10 ** torch.empty(5000).uniform_(-4, -1)
    model, plain = weight_of(torch.zeros(5000), by_torch), Weights(torch.zeros(5000))
    ours = stoker.FusedAdamW(model.parameters(), state_bits=8, amsgrad=amsgrad)
    theirs = torch.optim.AdamW(plain.parameters(), amsgrad=amsgrad)
    for _ in range(300):
        model.values[0].grad = plain.values[0].grad = scales * (1 + torch.randn(5000))
        ours.step()
        theirs.step()
    ratio = model.values[0] / plain.values[0]
    assert ratio.mean().item() == pytest.approx(1, abs=0.03)
    assert 0.6 < ratio.min() < ratio.max() < 1.6


@each_path
def test_a_tiny_gradient_beside_a_huge_one_never_takes_a_larger_step(by_torch):
    model = weight_of(torch.zeros(4096), by_torch)
    model.values[0].grad = 10 ** torch.empty(4096).uniform_(-12, 3)
    model.values[0].grad[::7] = 0
    optimizer = stoker.FusedAdamW(model.parameters(), lr=1, eps=1e-20, weight_decay=0, state_bits=8)
    for _ in range(20):
        optimizer.step()
    assert model.values[0].abs().max() < 20 * 1.3
    assert not model.values[0][::7].any()


def test_8_bit_state_is_a_quarter_the_size_and_resumes_bit_for_bit(tmp_path):
    model = Weights(torch.randn(300, 301), torch.randn(100), torch.randn(70, 80).t())
    gradients = [torch.randn(weight.shape) for weight in model.values]
    optimizer = stoker.FusedAdamW(model.parameters(), state_bits=8)
    accelerate(model, optimizer).step(gradients, dot)
    held = sum(t.nbytes for state in optimizer.state.values() for t in state.values())
    assert held < 0.26 * 8 * sum(weight.numel() for weight in model.values)

    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    twin = Weights(*(weight.contiguous() for weight in snapshot(model)[:2]), snapshot(model)[2])
    resumed = stoker.FusedAdamW(twin.parameters())
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    accelerate(model, optimizer).step(gradients, dot)
    accelerate(twin, resumed).step(gradients, dot)
    assert_identical(snapshot(twin), snapshot(model))


def test_state_is_converted_when_state_bits_changes():
    plain = Weights(torch.zeros(5000))
    plain.values[0].grad = torch.rand(5000) + 1
    theirs = torch.optim.AdamW(plain.parameters())
    theirs.step()
    model = copy.deepcopy(plain)
    model.values[0].grad = plain.values[0].grad
    ours = stoker.FusedAdamW(model.parameters(), state_bits=8)
    ours.load_state_dict(theirs.state_dict())
    for bits, dtype in [(8, torch.uint8), (32, torch.float32)]:
        assert ours.param_groups[0]["state_bits"] == 8
        ours.param_groups[0]["state_bits"] = bits
        ours.step()
        theirs.step()
        assert ours.state[model.values[0]]["exp_avg"].dtype == dtype
    torch.testing.assert_close(model.values[0], plain.values[0], rtol=0.1, atol=0)


@each_path
@pytest.mark.parametrize("kind", [stoker.SGD, torch.optim.SGD])
@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.5, 2**-7),
        (torch.bfloat16, -1.5, 2**-7),
        (torch.float16, 1.5, 2**-10),
        (torch.float16, -(2**-16), 2**-24),
    ],
)
def test_changes_far_below_a_weights_spacing_add_up(kind, dtype, start, spacing, by_torch, variant):
    model = weight_of(torch.full((20_001,), start, dtype=dtype), by_torch)
    accelerator = accelerate(model, kind(model.parameters(), lr=spacing / 10))
    for _ in range(40):
        accelerator.step([1.0], lambda model, _: model.values[0].float().sum())
    moved = (start - model.values[0].double()) / spacing
    assert moved.mean().item() == pytest.approx(4, rel=0.02)
    assert moved.var().item() == pytest.approx(40 * 0.1 * 0.9, rel=0.1)  # Independent draws.


@pytest.mark.parametrize(
    ("kind", "dtype", "state_dtype"),
    [
        (stoker.FusedAdamW, torch.bfloat16, torch.float32),
        (stoker.FusedAdamW, torch.float16, torch.float32),
        (torch.optim.AdamW, torch.bfloat16, torch.bfloat16),
    ],
)
def test_adamw_on_16_bit_weights_follows_fp32_on_average(kind, dtype, state_dtype):
    model, plain = Weights(torch.ones(5000, dtype=dtype)), Weights(torch.ones(5000))
    optimizer, ema = kind(model.parameters(), 2e-4), stoker.EMA(model, 0.0)
    accelerator = accelerate(model, optimizer, ema=ema)
    theirs = torch.optim.AdamW(plain.parameters(), 2e-4)
    for _ in range(200):
        plain.values[0].grad = gradient = 1e-3 * (1 + torch.randn(5000))
        accelerator.step([gradient], dot)
        theirs.step()
    change = 1 - model.values[0].double().mean()
    assert change.item() == pytest.approx(1 - plain.values[0].mean().item(), rel=0.02)
    assert optimizer.state[model.values[0]]["exp_avg_sq"].dtype == state_dtype
    assert_identical(ema.state_dict()["averages"]["values.0"], model.values[0].float())


def test_torchs_own_step_still_takes_the_state_of_bf16_weights():
    model = Weights(torch.zeros(3, dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), 0.5, weight_decay=0)
    accelerate(model, optimizer).step([1.0], dot)
    model.values[0].grad = torch.ones_like(model.values[0])
    optimizer.step()
    assert model.values[0].tolist() == pytest.approx([-1] * 3, rel=0.02)


def test_an_optimizer_that_would_keep_squares_in_fp16_is_refused():
    model = Weights(torch.zeros(3))
    with pytest.raises(ValueError, match="AdamW would keep its state in fp16"):
        accelerate(model, torch.optim.AdamW(model.parameters()), dtype="p=f16")
    assert model.values[0].dtype == torch.float32


@pytest.mark.parametrize("fused", [True, False])
def test_a_gradient_too_small_for_fp16_still_moves_an_fp16_weight(fused):
    model = Weights(torch.zeros(3, dtype=torch.float16))
    accelerator = accelerate(model, stoker.Lion(model.parameters(), 0.5), fused_optimizer=fused)
    accelerator.step([], lambda model, _: model.values[0].float().sum() * 1e-9)
    assert model.values[0].tolist() == [-0.5] * 3


def test_an_optimizer_that_would_round_to_nearest_warns():
    model = Weights(torch.zeros(3, dtype=torch.bfloat16))
    with pytest.warns(UserWarning, match="Adagrad steps 16-bit weights by its own step"):
        accelerate(model, torch.optim.Adagrad(model.parameters())).step([1.0], dot)
