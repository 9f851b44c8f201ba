"""Bad input is refused by name with the weights untouched, and a failed step does no harm."""

import copy
import os
import pickle
import signal

import pytest
import torch
from support import (
    Weights,
    accelerate,
    assert_identical,
    classify,
    dot,
    labelled,
    run_python,
    small_mlp,
    snapshot,
)

import stoker
from stoker import AcceleratorConfig


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"grad_acum_steps": 2}, TypeError, "'grad_acum_steps'; did you mean 'grad_accum_steps'"),
        ({"grad_accum_steps": 0}, ValueError, "grad_accum_steps must be .* 1 or more, but got 0"),
        ({"grad_accum_steps": 2.5}, TypeError, "must be an integer, but got 2.5"),
        ({"grad_accum_steps": True}, TypeError, "must be an integer, but got True"),
        ({"grad_accum_steps": 10**30}, TypeError, "must be an integer, but got 1e.30"),
        ({"max_grad_norm": float("nan")}, ValueError, "max_grad_norm must be finite"),
        ({"kernels": "no"}, TypeError, "kernels must be True or False, but got 'no'"),
        ({"scheduler_interval": "step"}, ValueError, "one of 'update', 'epoch'"),
        ({"dtype": object()}, TypeError, "dtype cannot be"),
    ],
)
def test_a_bad_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        AcceleratorConfig(**options)
    config = AcceleratorConfig()
    with pytest.raises(error, match=message):
        setattr(config, *next(iter(options.items())))
    assert config == AcceleratorConfig()


def test_an_option_that_nothing_would_act_on_is_refused():
    with pytest.raises(ValueError, match=r"compile_mode must be one of .*'quick'"):
        accelerate(small_mlp(), compile=True, compile_mode="quick")


def test_ranks_with_nowhere_to_meet_are_refused_unless_they_are_to_be_separate(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="distributed=False"):
        accelerate(small_mlp())
    accelerate(small_mlp(), distributed=False)


def test_a_config_is_a_value():
    config = AcceleratorConfig(dtype=["bf16", "FP32"], max_grad_norm=2)
    assert pickle.loads(pickle.dumps(config)) == copy.copy(config) == config
    assert AcceleratorConfig(**config.to_dict()) == config != config.replace(kernels=False)
    assert repr(config) == "AcceleratorConfig(dtype=['bf16', 'FP32'], max_grad_norm=2.0)"


def test_parts_built_on_another_model_are_refused():
    model, other = small_mlp(), small_mlp()
    foreign = torch.optim.SGD(other.parameters(), 1)
    with pytest.raises(ValueError, match="optimizer was built on another model"):
        accelerate(model, foreign)
    with pytest.raises(ValueError, match="EMA was built on another model"):
        accelerate(model, ema=stoker.EMA(other))
    with pytest.raises(ValueError, match="scheduler was built on another optimizer"):
        accelerate(model, scheduler=torch.optim.lr_scheduler.LinearLR(foreign))


def test_arguments_of_the_wrong_kind_are_refused():
    model = small_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        stoker.Accelerator(optimizer, model)
    with pytest.raises(TypeError, match="such as a config, by its keyword"):
        stoker.Accelerator(model, optimizer, AcceleratorConfig())
    with pytest.raises(ValueError, match="LBFGS evaluates the loss again"):
        stoker.Accelerator(model, torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="device 'cuda:99' was asked for"):
        stoker.Accelerator(model, optimizer, device="cuda:99")


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda m, b: m(b[0]), ValueError, r"scalar, but has shape \[8, 5\]"),
        (lambda m, b: None, TypeError, "loss must be a tensor"),
        (lambda m, b: classify(m, b).item(), TypeError, "but got the number"),
        (lambda m, b: {"cost": classify(m, b)}, TypeError, r"keys \['cost'\]"),
        (lambda m, b: classify(m, b).detach(), ValueError, "does not depend on any trainable"),
        (lambda m, b: (classify(m, b), m(b[0])), TypeError, "count must be one number"),
        (lambda m, b: (classify(m, b), -1), ValueError, "0 or more, but got -1"),
    ],
)
def test_a_bad_loss_is_refused(forward, error, message):
    model, (batch,) = small_mlp(), labelled(1)
    accelerator, before = accelerate(model), snapshot(model)
    with pytest.raises(error, match=message):
        accelerator.step(batch, forward)
    assert_identical(snapshot(model), before)
    accelerator.step(batch, classify)
    assert accelerator.updates == 1


def test_a_batch_that_holds_itself_is_refused():
    batch = []
    batch.append(batch)
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        accelerate(small_mlp()).step(batch, classify)


def press_ctrl_c(*_):
    os.kill(os.getpid(), signal.SIGINT)


def fail(*_):
    raise LookupError("the user's own error")


@pytest.mark.parametrize(
    ("trouble", "error"), [(fail, LookupError), (press_ctrl_c, KeyboardInterrupt)]
)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_step_discards_the_window_and_the_next_one_works(trouble, error, phase):
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=2)
    accelerator.step([100.0], dot)

    def forward(model, _):
        loss = 100 * model.values[0]
        trouble() if phase == "forward" else loss.register_hook(trouble)
        return loss

    with pytest.raises(error):
        accelerator.step(None, forward)
    assert model.values[0] == 0
    counted = accelerator.report().ops
    torch.ones(4, 4) @ torch.ones(4, 4)
    assert accelerator.report().ops == counted, "the scope was left open"
    accelerator.step([1.0], dot)
    accelerator.step([3.0], dot)
    assert model.values[0] == -2


def test_ctrl_c_within_an_update_waits_for_its_end():
    model = Weights(0.0, 0.0)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizer.register_step_pre_hook(press_ctrl_c)
    scheduler, ema = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1), stoker.EMA(model)
    accelerator = accelerate(model, optimizer, scheduler=scheduler, ema=ema)
    with pytest.raises(KeyboardInterrupt):
        accelerator.step([1.0, 2.0], dot)
    assert [weight.item() for weight in model.values] == [-1, -2]
    assert (accelerator.updates, ema.updates, scheduler.last_epoch) == (1, 1, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_bad_variant_in_the_environment_is_refused():
    result = run_python(
        """
        import stoker, torch
        model = torch.nn.Linear(1, 1)
        stoker.Accelerator(model, torch.optim.SGD(model.parameters()))
        """,
        STOKER_CPU="avx9000",
    )
    assert (
        "ValueError: STOKER_CPU must be amx, avx512_bf16, avx512, avx2 or portable" in result.stderr
    )


@pytest.mark.slow
def test_a_warning_that_is_an_error_leaves_the_heap_whole():
    result = run_python("""
        import warnings, torch, stoker
        warnings.simplefilter("error", UserWarning)
        for _ in range(200):
            model = torch.nn.Linear(3, 1)
            accelerator = stoker.Accelerator(model, torch.optim.SGD(model.parameters()))
            try:
                accelerator.step(torch.full((2, 3), torch.nan), lambda model, x: model(x).sum())
            except UserWarning:
                print("refused")
    """)
    assert (result.returncode, result.stdout.count("refused")) == (0, 200), result.stderr
