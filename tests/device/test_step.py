"""The rest of a step on a GPU: precision, torch's settings, layouts, batches and the Trainer."""

import copy

import pytest
import torch
from budgets import convolutional
from devices import (
    CAPABILITY,
    DEVICE,
    accelerate,
    assert_close,
    config,
    counters,
    driver,
    no_waiting,
    on_cpu,
    only_stand_in,
)
from support import Weights, assert_identical, classify, labelled, small_mlp
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import stoker


def with_sgd(model, **options):
    return accelerate(model, optim.SGD(model.parameters(), lr=0.05, momentum=0.9), **options)


def plainly_trained(model, batches, forward=classify):
    model = copy.deepcopy(model)
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in batches:
        forward(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_the_default_device_and_precision():
    accelerator = with_sgd(small_mlp(), dtype="auto")
    assert accelerator.device == DEVICE
    assert accelerator.report().features["kernels"] == "CUDA"
    with accelerator.scope():
        output = accelerator.model(torch.ones(2, 12, device=DEVICE))
    assert output.dtype == (torch.bfloat16 if CAPABILITY >= (8, 0) else torch.float16)


def test_a_device_that_is_absent_is_refused():
    model = small_mlp()
    with pytest.raises(ValueError, match=r":99' was asked for, but torch finds \d+ of that kind"):
        stoker.Accelerator(model, optim.SGD(model.parameters()), device=f"{DEVICE.type}:99")


@only_stand_in
@pytest.mark.parametrize(
    ("capability", "dtype", "chosen"),
    [
        (75, "auto", "fp16"),
        (80, "auto", "bf16"),
        (75, ["bf16", "fp16"], "fp16"),
        (86, ["f8_e4m3", "bf16"], "bf16"),
        (89, ["f8_e4m3", "bf16"], "f8_e4m3"),
        (0, "auto", "fp32"),
    ],
)
def test_the_precision_follows_the_card(capability, dtype, chosen):
    with driver(capability):
        accelerator = with_sgd(small_mlp(), dtype=dtype)
    assert accelerator.report().features["precision"].startswith(chosen)
    assert (accelerator.loss_scale is not None) == (chosen == "fp16")


@only_stand_in
def test_fp8_that_the_card_lacks_is_refused():
    with driver(86), pytest.raises(ValueError, match=r"capability 8\.9"):
        with_sgd(small_mlp(), dtype="f8_e4m3")
    with pytest.raises(ValueError, match="e5m2"):
        with_sgd(small_mlp(), dtype="f8_e5m2")


@only_stand_in
def test_another_makers_gpu_takes_the_generic_path():
    model, batches = convolutional(), labelled(2, (4, 3, 8, 8))
    expected, launches = plainly_trained(model, batches), torch.ops.stand_in.launches()
    with driver(0):
        accelerator = with_sgd(model)
        for batch in batches:
            accelerator.step(batch, classify)
        assert "none for this device" in accelerator.report().features["kernels"]
    assert torch.ops.stand_in.launches() == launches
    assert_close(on_cpu(model), expected)


def test_the_loss_scale_falls_before_the_next_backward_pass():
    model, scale = Weights(torch.zeros(4)), stoker.LossScaleConfig(2**13, growth_interval=2)
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    accelerator = accelerate(model, optimizer, dtype="fp16", loss_scale=scale, max_grad_norm=0)
    for _ in range(10):
        accelerator.step(None, lambda model, _: model.values[0].half().float().sum() * 2)
    # 2^15 overflows, at the fifth and the eighth attempt.
    assert (accelerator.updates, accelerator.skipped) == (8, 2)
    assert model.values[0].tolist() == [-16.0] * 4


def switches():
    backends = torch.backends
    return {
        "products": backends.cuda.matmul.fp32_precision == "tf32",
        "convolutions": backends.cudnn.conv.fp32_precision == "tf32",
        "benchmark": backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@pytest.fixture(params=["default", "old interface", "new interface"])
def _users_own_settings(request):
    if request.param == "old interface":
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32 = False
    if request.param == "new interface":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    assert request.param != "old interface" or torch.get_float32_matmul_precision() == "medium"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.usefixtures("_users_own_settings")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tf32": True, "cudnn_benchmark": True}, [True, True, True, False]),
        ({"tf32": False, "cudnn_benchmark": False}, [False, False, False, False]),
        ({"tf32": True, "cudnn_benchmark": True, "deterministic": True}, [True, True, False, True]),
    ],
)
def test_torchs_switches_hold_for_the_step_and_are_put_back(options, expected):
    accelerator, before, seen = with_sgd(Weights(torch.ones(3)), **options), switches(), []

    def forward(model, fails):
        seen.append(switches())
        assert torch.backends.cuda.matmul.allow_tf32 == options["tf32"]  # As Inductor reads it.
        loss = model.values[0].sum()
        loss.register_hook(lambda _: seen.append(switches()))
        return 1 / 0 if fails else loss

    accelerator.step(False, forward)
    with accelerator.scope():
        loss = forward(accelerator.model, False)
    accelerator.backward(loss)
    with pytest.raises(ZeroDivisionError):
        accelerator.step(True, forward)
    assert [list(each.values()) for each in seen] == [expected] * 5
    assert switches() == before


@pytest.mark.usefixtures("_users_own_settings")
@pytest.mark.parametrize("dtype", [None, "fp32", "bf16", "auto"])
def test_tf32_comes_only_with_a_dtype_that_asks_for_speed(dtype):
    accelerator, before = with_sgd(Weights(torch.ones(3)), dtype=dtype, tf32=None), switches()
    with accelerator.scope():
        for switch in ("products", "convolutions"):
            assert switches()[switch] == (dtype in ("bf16", "auto") or before[switch])


@pytest.mark.filterwarnings("ignore:Stoker skipped")
def test_a_late_skip_leaves_nothing_in_batch_norm():
    model, batches = nn.Sequential(nn.BatchNorm1d(12), small_mlp()), labelled(4)
    expected = plainly_trained(model, batches)
    batches.insert(2, (torch.full((8, 12), torch.nan), batches[0][1]))
    accelerator = with_sgd(model)
    batches = [[each.pin_memory() for each in batch] for batch in batches]
    accelerator.step(batches[0], classify)
    with no_waiting():
        for batch in batches[1:]:
            accelerator.step(batch, classify)
    assert_close(on_cpu(model), expected)


@pytest.mark.usefixtures("_users_own_settings")
def test_torchs_switches_are_put_back_when_scopes_end_out_of_turn():
    before, model = switches(), Weights(torch.ones(3))
    first, second = (with_sgd(model, tf32=tf32).scope() for tf32 in (True, False))
    first.__enter__()
    with second:
        inside = switches()
        first.__exit__(None, None, None)
        assert switches() == inside
    assert switches() == before


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = convolutional()[:3], nn.Linear(24 * 8 * 8, 5)

    def forward(self, images):
        features = self.body(images)
        self.was_channels_last = stoker._C.undisguised(features).stride(1) == 1
        return self.head(features.view(len(images), -1))


@pytest.mark.parametrize("channels_last", [True, False])
def test_channels_last_does_not_break_a_view_or_stay_in_the_model(channels_last):
    model, batches = Viewing(), labelled(3, (4, 3, 8, 8))
    expected = plainly_trained(model, batches)
    accelerator = with_sgd(model, channels_last=channels_last)
    for batch in batches:
        accelerator.step(batch, classify)
    assert model.was_channels_last == channels_last
    assert all(weight.is_contiguous() for weight in model.parameters())
    assert_close(on_cpu(model), expected)


def test_whole_steps_do_not_wait_and_a_pinned_batch_may_be_refilled():
    model, batches = small_mlp(), labelled(6)
    expected = plainly_trained(model, batches)
    accelerator, staging = with_sgd(model), [each.pin_memory() for each in batches[0]]

    def step(batch):
        torch._foreach_copy_(staging, batch)
        accelerator.step(staging, classify)

    step(batches[0])
    with no_waiting():
        for batch in batches[1:]:
            step(batch)
    assert_close(on_cpu(model), expected)


@only_stand_in
def test_the_loaders_batches_are_pinned_and_come_on_a_side_stream():
    data = TensorDataset(*labelled(1, (32, 12))[0])
    accelerator = with_sgd(small_mlp(), loader=DataLoader(data, 8))
    before = counters()["on_side_streams"]
    for batch in accelerator.dataloader:
        assert all(each.is_pinned() for each in batch)
        accelerator.step(batch, classify)
    assert counters()["on_side_streams"] - before == sum(each.nbytes for each in data.tensors)


@only_stand_in
def test_the_stand_in_notices_a_race():
    side = torch.Stream(DEVICE)
    with side:
        values = torch.ones(4).to(DEVICE, non_blocking=True)
    values.sum()
    del values
    assert torch.ops.stand_in.take_races() > 0


def test_a_gradient_in_memory_that_is_used_again_still_accumulates():
    """As a CUDA graph's outputs are."""
    memory = torch.zeros(3, device=DEVICE)

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(_, weight):
            memory.fill_(torch.nan)
            return weight.sum()

        @staticmethod
        def backward(_, upstream):
            return memory.fill_(0.25).detach()

    model = Weights(torch.zeros(3))
    accelerator = with_sgd(model, grad_accum_steps=5)
    for _ in range(4):
        accelerator.step(None, lambda model, _: Replayed.apply(model.values[0]))
    assert model.values[0].grad.tolist() == [1.0] * 3


def test_verify_turns_dropout_off_there_too():
    result = stoker.verify(small_mlp(0.5), optim.AdamW, labelled(2), classify, config())
    assert result.ok, result


def fit(run_dir, updates, poisoned=(), **options):
    torch.manual_seed(0)
    model, batches = small_mlp(0.2), labelled(40)
    for number in poisoned:
        batches[number][0].fill_(torch.nan)
    optimizer = optim.AdamW(model.parameters(), 1e-2)
    trainer = stoker.Trainer(
        model,
        optimizer,
        batches,
        forward_fn=classify,
        scheduler=stoker.create_cosine_schedule(optimizer, 5, 50),
        ema=stoker.EMA(model, 0.9),
        max_updates=updates,
        run_dir=run_dir,
        config=config(deterministic=True),
        **options,
    )
    trainer.fit()
    return trainer


@pytest.mark.filterwarnings("ignore:Stoker skipped an update")
def test_a_trainer_with_skips_stops_and_resumes_exactly(tmp_path):
    options = {"poisoned": [4, 9, 10, 18], "save_every": 5, "log_every": 7}
    unbroken = fit(tmp_path / "unbroken", 30, **options)
    assert fit(tmp_path / "broken", 16, **options).updates == 16
    resumed = fit(tmp_path / "broken", 30, **options)
    assert (resumed.updates, resumed.accelerator.skipped) == (30, 4)
    assert_identical(on_cpu(resumed.model), on_cpu(unbroken.model))
    assert resumed.scheduler.last_epoch == resumed.ema.state_dict()["updates"] == 30


@only_stand_in
def test_a_trainer_waits_only_when_something_is_due():
    def waits(updates):
        before = counters()["waits"]
        fit(None, updates)
        return counters()["waits"] - before

    fit(None, 1)
    assert waits(30) == waits(10)
