import copy
import math
import pickle
import random

import pytest
import torch
from support import Weights, assert_identical, classify, labelled, small_mlp
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32
from torch.utils.checkpoint import checkpoint

import stoker
from stoker import LossScaleConfig, Policy, PrecisionHandler


@pytest.mark.parametrize(
    ("text", "types"),
    [
        ("p=f32,c=f8_e4m3,o=f32", (float32, float8_e4m3fn, float32)),
        (" Compute = HALF , ", (float32, float16, float16)),
        ("params=torch.bfloat16", (bfloat16, bfloat16, bfloat16)),
        ("output=fp16,C=Float8_E5M2", (float32, float8_e5m2, float16)),
        ("float16", (float16, float16, float16)),
    ],
)
def test_the_policy_grammar(text, types):
    policy = Policy.from_string(text)
    assert (policy.param_dtype, policy.compute_dtype, policy.output_dtype) == types
    assert policy == Policy(*types) == Policy.from_string(str(policy))
    assert pickle.loads(pickle.dumps(policy)) in {policy}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "unknown dtype ''"),
        ("c=", "unknown dtype ''"),
        ("comput=f16", "unknown policy key 'comput'; did you mean 'compute'"),
        ("p=f32,params=f16", "gives 'params' twice"),
        ("p=f32,bf16", "'bf16' in the policy 'p=f32,bf16' has no key"),
    ],
)
def test_a_bad_policy_is_refused_by_name(text, message):
    with pytest.raises(ValueError, match=message):
        PrecisionHandler(text)


def test_casts_take_the_floating_leaves_of_any_tree():
    handler = PrecisionHandler("p=bf16,c=f8_e4m3,o=f16")
    tree = {"a": [torch.tensor([1e6, -1e6, math.inf]), "text"], "ids": torch.arange(3)}
    assert handler.cast_params(tree)["a"][0].dtype == bfloat16
    assert handler.cast_for_output(tree)["a"][0].dtype == float16
    cast = handler.cast_for_compute(tree)
    assert (cast["a"][1], cast["ids"].dtype) == ("text", torch.int64)
    expected = torch.tensor([448, -448, math.nan])
    torch.testing.assert_close(cast["a"][0].float(), expected, equal_nan=True)
    assert handler.cast_params(small_mlp())[0].weight.dtype == bfloat16


def test_inference_computes_as_autocast_does_and_casts_the_output():
    model, x = small_mlp(), torch.randn(4, 12)
    infer = PrecisionHandler("c=bf16,o=f32").inference_wrapper(
        lambda x, *, scale: [model(x) * scale]
    )
    (output,) = infer(x, scale=2)
    with torch.autocast("cpu"):
        torch.testing.assert_close(output, 2 * model(x).float(), rtol=0, atol=0.02)
    assert output.equal(output.bfloat16().float())
    assert not output.requires_grad


def test_gradients_come_back_from_the_scaled_path_as_the_unscaled_runs():
    model, batches = small_mlp(), labelled(2)
    plain = copy.deepcopy(model)
    step = PrecisionHandler("f32").training_step_wrapper(classify)
    for batch in batches:
        loss, finite = step(model, batch)
        expected = classify(plain, batch)
        expected.backward()
        torch.testing.assert_close((loss, finite), (expected.detach(), True))
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize(("dynamic", "scale_after"), [(True, 2**14), (False, 2**15)])
def test_an_overflow_leaves_the_gradients_as_they_were(dynamic, scale_after):
    model = Weights(1.0)
    handler = PrecisionHandler("c=f16", dynamic, LossScaleConfig())
    step = handler.training_step_wrapper(lambda factor: model.values[0].half().float() * factor)
    assert step(2.0**-30)[1]
    assert not step(4.0)[1]
    assert (model.values[0].grad, handler.loss_scale.loss_scale) == (2.0**-30, scale_after)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * torch.ones(2), "must return a scalar loss"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "use_reentrant=False"),
    ],
)
def test_a_step_that_cannot_be_scaled_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        PrecisionHandler("f32").training_step_wrapper(function)(torch.ones((), requires_grad=True))


def test_the_scale_moves_as_torchs_grad_scaler_does_and_is_restored():
    chance, config = random.Random(0), LossScaleConfig(2**20, 3, 4, min_scale=1e-30)
    ours, theirs = stoker.DynamicLossScale(config), torch.amp.GradScaler("cpu", 2**20, 4, 0.25, 3)
    model = Weights(0.0)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(60):
        finite = chance.random() < 0.8
        assert_identical(ours.scale([torch.ones(())]), theirs.scale([torch.ones(())]))
        model.values[0].grad = torch.tensor(1 if finite else math.inf).float()
        theirs.step(optimizer)
        theirs.update()
        state, ours = ours.state_dict(), stoker.DynamicLossScale(config)
        ours.load_state_dict(state)
        ours.adjust(finite)
    assert ours.unscale(torch.tensor(theirs.get_scale())) == 1


@pytest.mark.parametrize(
    "options",
    [{"initial_scale": 0.5}, {"growth_interval": 0}, {"scale_factor": 1}, {"min_scale": 0}],
)
def test_a_bad_loss_scale_setting_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        LossScaleConfig(**options)


def test_an_fp8_policy_gives_results_in_the_working_type():
    infer = PrecisionHandler("c=f8_e4m3").inference_wrapper(torch.nn.functional.linear)
    torch.testing.assert_close(
        infer(torch.ones(1, 800), torch.ones(1, 800)), torch.tensor([[800.0]])
    )


def test_a_copy_keeps_the_policy_and_the_scale():
    handler = PrecisionHandler("c=f16", loss_scale_config=LossScaleConfig(64))
    handler.loss_scale.adjust(False)
    twin = pickle.loads(pickle.dumps(handler))
    assert (twin.policy, twin.loss_scale.loss_scale) == (handler.policy, 32)
