"""An Accelerator's `dtype` and loss scale."""

import copy
import math
from pathlib import Path

import pytest
import torch
from support import (
    HELPERS,
    Weights,
    accelerate,
    assert_identical,
    assert_near,
    classify,
    dot,
    labelled,
    run_python,
    small_mlp,
    snapshot,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

NARROW = ["bf16", "fp16", "f8_e4m3"]


def through_a_layer(model, gradient):
    return model(torch.ones(1, 1)).float().sum() * gradient


def one_weight():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), (torch.half, torch.half)])
@pytest.mark.parametrize("kernels", [True, False])
def test_products_really_see_narrow_inputs_and_clipping_still_applies(name, dtype, kernels):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1 + 2**-12, -1]])
    accelerator = accelerate(model, dtype=name, kernels=kernels, max_grad_norm=1)
    before = model.weight.detach().clone()
    inputs = torch.tensor([[0.75, 0.75], [0, 0.25]])
    accelerator.step(inputs, lambda model, x: {"loss": model(x).sum(), "y": model(x)})
    assert accelerator.last_output["y"].dtype == dtype
    assert accelerator.last_output["y"][0] == 0
    assert accelerator.grad_norm == 1.25
    torch.testing.assert_close(before - model.weight, torch.tensor([[0.6, 0.8]]))
    assert not torch.is_autocast_enabled("cpu")


def test_a_scaled_gradient_is_clipped_by_its_true_norm():
    model = Weights([0.0, 0.0])
    accelerator = accelerate(model, max_grad_norm=1, loss_scale=stoker.LossScaleConfig(1024))
    accelerator.backward(dot(model, [[3.0, 4.0]])[0])
    assert model.values[0].grad.tolist() == [3072, 4096]
    accelerator.update()
    assert accelerator.grad_norm == 5
    assert model.values[0].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, stoker.Adafactor])
def test_scaling_by_a_power_of_two_changes_no_bit(kind):
    def run(scale):
        torch.manual_seed(0)
        model = small_mlp()
        options = {"grad_accum_steps": 2, "max_grad_norm": 0.1, "loss_scale": scale}
        accelerator = accelerate(model, kind(model.parameters()), **options)
        losses = [accelerator.step(batch, classify) for batch in labelled(8)]
        return losses, snapshot(model)

    assert_identical(run(stoker.LossScaleConfig(growth_interval=2)), run(None))


def test_fp16_keeps_a_gradient_that_would_vanish_unscaled():
    model = one_weight()
    accelerate(model, dtype="fp16").step(2.0**-30, through_a_layer)
    assert model.weight == -(2.0**-30)


def test_one_overflow_in_ten_skips_one_of_everything_without_a_warning():
    model = one_weight()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler, ema = stoker.get_scheduler("constant", optimizer), stoker.EMA(model)
    accelerator = accelerate(model, optimizer, scheduler=scheduler, ema=ema, dtype="fp16")
    for attempt in range(10):
        accelerator.step(3.0 if attempt == 4 else 1.0, through_a_layer)
    counts = optimizer.state[model.weight]["step"], scheduler.last_epoch, ema.updates
    assert (counts, accelerator.skipped) == ((9, 9, 9), 1)
    assert accelerator.loss_scale.state_dict() == {"loss_scale": 2**14, "clean_updates": 5}
    assert accelerator.report().features["loss scale"] == "16384"


def test_an_fp16_loss_survives_a_scale_beyond_its_range():
    accelerator = accelerate(one_weight(), dtype="fp16", loss_scale=stoker.LossScaleConfig(2**17))
    for _ in range(3):
        loss = accelerator.step(torch.ones(1, 1), lambda model, x: model(x).sum())
    assert (accelerator.skipped, accelerator.updates, loss.dtype) == (2, 1, torch.float32)


def test_nan_on_every_step_ends_at_the_minimum_with_an_error_that_names_a_parameter():
    accelerator = accelerate(one_weight(), dtype="fp16")

    def train():
        for _ in range(200):
            accelerator.step(math.nan, through_a_layer)

    with (
        pytest.warns(UserWarning, match="'weight' is not finite"),
        pytest.raises(RuntimeError, match=r"100 updates in a row .* gradient of 'weight'"),
    ):
        train()
    assert (accelerator.loss_scale.loss_scale, accelerator.skipped) == (1, 115)


@pytest.mark.parametrize("dtype", ["bf16", "f8_e4m3", "f8_e5m2", "p=bf16"])
@pytest.mark.parametrize("where", ["input", "gradient"])
def test_one_infinity_skips_the_update(dtype, where, variant):
    model = nn.Linear(40, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    accelerator = accelerate(model, optimizer, dtype=dtype)
    batch = {"input": torch.randn(5, 40), "gradient": torch.randn(5, 3)}

    def forward(model, batch):
        return (model(batch["input"]) * batch["gradient"]).sum()

    accelerator.step(batch, forward)
    before = snapshot(model), copy.deepcopy(optimizer.state_dict()["state"])
    batch[where][2, 1] = math.inf
    model.bias.requires_grad_(False)
    with pytest.warns(UserWarning, match="'weight' is not finite"):
        accelerator.step(batch, forward)
    assert_identical((snapshot(model), optimizer.state_dict()["state"]), before)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("kernels", [True, False])
def test_one_scope_holds_evaluation_training_and_updates(dtype, kernels):
    model, batches = small_mlp(), labelled(3)
    twin = copy.deepcopy(model)
    ours, by_steps = (accelerate(each, dtype=dtype, kernels=kernels) for each in (model, twin))
    with ours.scope():
        for batch in batches:
            with torch.no_grad():
                classify(model, batch)
            ours.backward(classify(model, batch))
            ours.update()
    for batch in batches:
        by_steps.step(batch, classify)
    assert_identical(snapshot(model), snapshot(twin))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_recomputed_in_the_same_precision(dtype, reentrant, variant):
    def run(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 12), small_mlp(dropout=0.3))
        accelerate(model, dtype=dtype).step(
            labelled(1)[0],
            lambda model, batch: classify(lambda x: call(model[1], model[0](x)), batch),
        )
        return snapshot(model)

    recomputed = run(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_identical(recomputed, run(lambda block, x: block(x)))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.body, self.head = kind(6, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.body(x)[0][:, -1])


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU()),
        *(nn.ConvTranspose2d(16, 4, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5)),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(24, 3, 40, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(7 * 24, 5))


MODELS = {
    "convolutional": (convolutional, (8, 3, 12, 12)),
    "transformer": (transformer, (12, 7, 24)),
    "lstm": (lambda: Recurrent(nn.LSTM), (8, 5, 6)),
    "gru": (lambda: Recurrent(nn.GRU), (8, 5, 6)),
}


@pytest.mark.parametrize("pinned", [None, stoker.cpu_variants()[0]])
@pytest.mark.parametrize("dtype", [*NARROW, "p=bf16", "p=bf16,c=f8_e4m3"])
@pytest.mark.parametrize("name", MODELS)
def test_whole_models_stay_near_plain_fp32(name, dtype, pinned, request):
    request.addfinalizer(lambda: stoker.pin_cpu_variant(None))
    stoker.pin_cpu_variant(pinned)
    make, shape = MODELS[name]
    config = stoker.AcceleratorConfig(dtype=dtype, verbose=False)
    result = stoker.verify(make(), torch.optim.AdamW, labelled(2, shape), classify, config)
    assert result.ok, result
    assert 1e-4 < result.gradient_error < (0.25 if "f8" in dtype else 0.03)


def assert_steps_as_float64(model, batch, tolerance, **options):
    """Turns dropout off. The learning rate is 1, so the weights move by their gradients."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, nn.MultiheadAttention):
            layer.dropout = 0.0
    plain = copy.deepcopy(model).double()
    expected = classify(plain, (batch[0].double(), batch[1]))
    expected.backward()
    assert_near(accelerate(model, **options).step(batch, classify), expected.detach(), tolerance)
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    trained = [(ours, start) for ours, start in pairs if start.requires_grad]
    moves = torch.cat([(start - ours).detach().flatten() for ours, start in trained])
    assert_near(moves, torch.cat([start.grad.flatten() for _, start in trained]), tolerance)


def test_whole_models_train_where_onednn_has_no_16_bit_kernels():
    source = """
        import stoker, torch, test_precision
        from support import accelerate, classify, labelled
        torch.manual_seed(0)
        stoker.pin_cpu_variant(stoker.cpu_variants()[0])
        for make, shape in test_precision.MODELS.values():
            for dtype, kernels in [("bf16", True), ("fp16", True), ("fp16", False)]:
                accelerator = accelerate(make(), dtype=dtype, kernels=kernels)
                assert accelerator.step(labelled(1, shape)[0], classify) > 0  # With dropout.
                tolerance = {"bf16": 2e-2, "fp16": 2e-3}[dtype]
                options = {"dtype": dtype, "kernels": kernels}
                batch = labelled(1, shape)[0]
                test_precision.assert_steps_as_float64(make(), batch, tolerance, **options)
    """
    result = run_python(
        source, cwd=Path(__file__).parent, PYTHONPATH=str(HELPERS), ONEDNN_MAX_CPU_ISA="AVX2"
    )
    assert result.returncode == 0, result.stderr


def test_a_policy_casts_weights_and_output_but_not_norms_tables_labels_or_the_loss():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model[0].register_buffer("table", torch.rand(3))
    optimizer, ema = stoker.FusedAdamW(model.parameters()), stoker.EMA(model)
    accelerator = accelerate(model, optimizer, ema=ema, dtype=stoker.Policy("bf16", None, "f16"))

    def forward(model, x):
        return {"loss": model(x).float()[0, 0], "label": x[0, 0].item(), "output": model(x)}

    accelerator.step(torch.full((8, 3), 1001.0), forward)
    narrow = [name for name, value in model.state_dict().items() if value.dtype == torch.bfloat16]
    assert narrow == ["0.weight", "0.bias"]
    loss, label, output = accelerator.last_output.values()
    assert (loss.dtype, label, output.dtype) == (torch.float32, 1001, torch.float16)
    assert accelerator.report().features["precision"].endswith("with bf16 weights")
    assert "FusedAdamW, fused" in accelerator.report()


def test_frozen_bf16_weights_do_not_decide_the_precision():
    model = small_mlp()
    model[0].bfloat16().requires_grad_(False)
    assert_steps_as_float64(model, labelled(1)[0], 1.5e-3, dtype="fp16")  # Too tight for bf16.


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize(
    ("dtype", "chosen"),
    [
        ("Auto", "fp32"),
        (["bf16", "fp16", "fp32"], "fp32"),
        ([torch.float16, torch.bfloat16], "fp16 (emulated), with fp32 weights"),
        (["p=f8_e4m3", "fp8"], "f8_e4m3 in linear layers (emulated), with fp32 weights"),
    ],
)
def test_the_choice_on_a_cpu_without_16_bit_instructions(dtype, chosen):
    assert accelerate(small_mlp(), dtype=dtype).report().features["precision"] == chosen


def test_auto_takes_bf16_for_large_products_on_a_cpu_that_has_it():
    def chosen(model):
        return accelerate(model, dtype="auto").report().features["precision"][:4]

    fastest = stoker.cpu_variants()[0]
    assert chosen(small_mlp()) == "fp32"
    assert chosen(nn.Linear(1024, 1024)) == (
        "bf16" if fastest in ("amx", "avx512_bf16") else "fp32"
    )
    assert chosen(nn.Conv2d(512, 512, 3)) == ("bf16" if fastest == "amx" else "fp32")


def test_auto_leaves_a_model_that_its_user_has_cast():
    model = small_mlp().double()
    plain, batch = copy.deepcopy(model), (torch.randn(8, 12).double(), torch.arange(8) % 5)
    assert_near(accelerate(model, dtype="auto").step(batch, classify), classify(plain, batch), 0)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("bf61", "unknown dtype 'bf61'; did you mean 'bf16'"),
        (["bf16", "int8"], "unknown dtype 'int8'"),
        (16, "dtype must be a name"),
        ("p=bf16,x=f32", "unknown policy key 'x'"),
        ("p=f8_e4m3", "FP8 weights cannot be trained"),
        ("p=bf16,c=fp16", "bf16 weights cannot be computed with in fp16; ask for 'p=fp32,c=fp16'"),
        ("double", "ask for 'p=fp64,c=fp64'"),
    ],
)
def test_a_bad_dtype_is_refused_with_the_model_untouched(dtype, message):
    model = small_mlp()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        accelerate(model, dtype=dtype)
    assert_identical(snapshot(model), before)
