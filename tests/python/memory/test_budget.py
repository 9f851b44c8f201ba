import errno
import multiprocessing
import random

import pytest
import torch
import torch.nn.functional as F
from budgets import (
    MIB,
    Run,
    adamw,
    blockless,
    convolutional,
    is_on_disk,
    smallest_budget,
    tall,
    texts,
    wide,
)
from support import (
    HELPERS,
    Weights,
    accelerate,
    assert_identical,
    classify,
    dot,
    labelled,
    run_python,
    snapshot,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker

pytestmark = pytest.mark.slow


def viewed():
    """Each norm's input has been put in order, which recomputing and offloading must not forget."""
    model = convolutional()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].view(-1).numel() and None)
    return model


SHORT = texts(4, rows=2, length=8)
CASES = {
    "tall": (tall, texts()),
    "wide": (wide, SHORT),
    "convolutional": (convolutional, labelled(4, (16, 3, 32, 32))),
    "viewed": (viewed, labelled(4, (16, 3, 32, 32))),
    "blockless": (blockless, labelled(4, (4096, 64))),
}


@pytest.fixture(autouse=True)
def _pool():
    accelerate(nn.Linear(1, 1))


def assert_fits_with_the_same_results(build, batches, budget, plain=None, **options):
    plain = plain or Run(build(), batches, **options)
    run = Run(build(), batches, memory_budget=budget, **options)
    assert_identical(run.results(), plain.results())
    assert run.peak <= budget
    assert "Recovered" not in run.accelerator.report()
    return run


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_any_budget_down_to_the_smallest_is_kept_and_changes_no_bit(case, window):
    build, batches = CASES[case]
    plain = Run(build(), batches, grad_accum_steps=window, ema=True)
    smallest = smallest_budget(build(), batches[0], grad_accum_steps=window)
    assert smallest < plain.peak * 0.6
    chance = random.Random(case)
    for share in (0.02, chance.uniform(0.1, 0.4), chance.uniform(0.4, 0.9), 1.1):
        budget = int(smallest + share * (plain.peak - smallest))
        assert_fits_with_the_same_results(
            build, batches, budget, plain, grad_accum_steps=window, ema=True
        )


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_changes_nothing_and_names_a_budget_that_does(case):
    build, batches = CASES[case]
    model = build()
    before = snapshot(model)
    smallest = smallest_budget(model, batches[0])
    assert_identical(snapshot(model), before)
    assert_fits_with_the_same_results(build, batches, smallest)
    with pytest.raises(ValueError, match=r"To lower that, .*smaller batch.*bf16"):
        Run(build(), batches, memory_budget=int(smallest * 0.9))
    assert not any(map(is_on_disk, Run(model, batches, memory_budget="1GiB").model.parameters()))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda model: stoker.FusedAdamW(model.parameters(), state_bits=8),
        lambda model: stoker.Adafactor(model.parameters()),
        lambda model: stoker.Muon(model.parameters()),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        lambda model: torch.optim.NAdam(model.parameters()),
        lambda model: torch.optim.Adagrad(model.parameters()),
    ],
)
def test_any_optimizer_steps_offloaded_weights(make_optimizer):
    run = assert_fits_with_the_same_results(
        wide, SHORT, 6 * MIB, make_optimizer=make_optimizer, max_grad_norm=0.5
    )
    assert run.plan.offload_weights
    assert run.model.head.weight is run.model.words.weight


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "p=bf16,c=bf16", "c=f8_e4m3"])
@pytest.mark.parametrize(("case", "budget"), [("tall", 8 * MIB), ("wide", 5 * MIB)])
def test_a_budget_keeps_the_precision_that_was_asked_for(case, budget, dtype):
    assert_fits_with_the_same_results(*CASES[case], budget, dtype=dtype)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 6, "n_positions": 48, "vocab_size": 97}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.transformer.wte.requires_grad_(False)
    return model


def test_a_hugging_face_model_with_a_frozen_embedding_and_its_cache_on():
    def forward(model, batch):
        return model(batch[0], labels=batch[0])

    plain = Run(gpt2(), texts(), forward)
    run = assert_fits_with_the_same_results(gpt2, texts(), plain.peak // 3, plain, forward=forward)
    assert run.plan.gradient_checkpointing
    assert run.accelerator.last_output.logits.shape == (16, 48, 97)


def test_a_cache_of_earlier_tokens_is_used_or_refused_and_never_dropped():
    def forward(model, batch):
        cache = model(batch[0][:, :20], use_cache=True).past_key_values
        return model(batch[0][:, 20:], past_key_values=cache, labels=batch[0][:, 20:]).loss

    assert_fits_with_the_same_results(gpt2, texts(2), 200 * MIB, forward=forward)
    with pytest.raises(ValueError, match="cache of earlier tokens"):
        Run(gpt2(), texts(2), forward, gradient_checkpointing=True)


def test_a_recomputed_block_draws_the_same_from_python():
    def build():
        random.seed(0)
        model = tall()
        for block in model.blocks:
            block.up.register_forward_hook(lambda _module, _inputs, y: y * random.random())
        return model

    assert assert_fits_with_the_same_results(build, texts(), 12 * MIB).plan.gradient_checkpointing


def test_a_graph_from_outside_the_step_gets_its_gradient_once():
    def train(budget):
        model, source = blockless(), nn.Linear(64, 64)
        inputs, offset = source(torch.ones(8, 64)).tanh(), source.bias.exp()
        accelerate(model, memory_budget=budget).step(inputs, lambda m, x: m(x + offset).sum())
        return [source.weight.grad, source.bias.grad, *model.parameters()]

    assert_identical(train("1GiB"), train(None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_own_checkpoints_work_over_offloaded_weights(reentrant):
    def forward(model, batch):
        x = model.words(batch[0])
        for block in [*model.blocks, model.blocks[0]]:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return F.cross_entropy(model.head(x).transpose(1, 2), batch[1])

    assert_fits_with_the_same_results(wide, SHORT, 6 * MIB, forward=forward)


@pytest.mark.parametrize("budget", [None, "200KiB"])
def test_micro_gradients_are_averaged_wherever_they_wait(budget):
    model = Weights(*(torch.zeros(4096) for _ in range(20)))
    accelerator = accelerate(model, grad_accum_steps=4, memory_budget=budget)
    for value in (1.0, 2.0, 3.0, 4.0):
        accelerator.step([value] * 20, dot)
    assert all(torch.equal(weight, torch.full((4096,), -2.5)) for weight in model.values)
    assert is_on_disk(model.values[0]) == (budget is not None)


@pytest.mark.parametrize("case", ["wide", "blockless"])
def test_a_change_in_place_is_caught_as_autograd_catches_it(case):
    build, batches = CASES[case]
    accelerator = Run(
        build(), batches, memory_budget=smallest_budget(build(), batches[0])
    ).accelerator

    def forward(model, batch):
        output = model(batch[0]).exp()
        loss = output.sum()
        with torch.no_grad():
            (output if case == "blockless" else model.blocks[2].up.weight).mul_(2)
        return loss

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        accelerator.step(batches[0], forward)


def test_weights_that_the_forward_pass_writes_to_keep_the_change():
    def forward(model, batch):
        model.blocks[1].up.weight.data.clamp_(-0.03, 0.03)
        with torch.no_grad():
            model.blocks[2].down.weight[:5].zero_()
        return classify(model, batch)

    assert_fits_with_the_same_results(wide, SHORT, 6 * MIB, forward=forward)


def test_a_split_batch_gives_the_whole_ones_loss_output_and_weights():
    def forward(model, batch):
        logits, labels = model(batch[0]), batch[1].masked_fill(batch[0] < 40, -100)
        loss, count = F.cross_entropy(logits, labels), int((labels >= 0).sum())
        return {"loss": loss, "count": count, "best": logits.argmax(1), "twice": 2 * loss, "n": 7}

    def train(**options):
        def sgd(model):
            return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        batches = [*texts(2, rows=16), *texts(2, rows=11)]
        return Run(tall(dropout=0.0), batches, forward, sgd, grad_accum_steps=2, **options)

    plain, split = train(), train(memory_budget="2500KiB", split_batch=True)
    assert split.plan.batch_size < 11
    assert split.peak <= 2500 * 1024
    assert split.accelerator.updates == 2
    torch.testing.assert_close(split.results()[:3], plain.results()[:3], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(split.accelerator.last_output, plain.accelerator.last_output)

    (ends_in_one_row,) = texts(1, rows=split.plan.batch_size + 1)
    for run in (plain, split):
        run.accelerator.step(ends_in_one_row, forward)
    torch.testing.assert_close(split.accelerator.last_output, plain.accelerator.last_output)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("one_scope", [False, True])
@pytest.mark.parametrize(("case", "budget"), [("tall", 12 * MIB), ("wide", 6 * MIB)])
def test_a_loop_of_ones_own_keeps_the_budget(case, budget, one_scope, planned):
    build, batches = CASES[case]
    plain, model = Run(build(), batches), build()
    accelerator = accelerate(model, adamw(model), memory_budget=budget)
    if planned:
        assert accelerator.plan_for(batches[0], classify).peak_bytes <= budget
    torch.manual_seed(3)
    if one_scope:
        with accelerator.scope():
            for batch in batches:
                accelerator.backward(classify(model, batch), len(batch[0]))
                accelerator.update()
    for batch in [] if one_scope else batches:
        with accelerator.scope():
            loss = classify(model, batch)
        accelerator.backward(loss, len(batch[0]))
        accelerator.update()
    assert_identical(model.state_dict(), plain.model.state_dict())
    assert ("No step has been measured" in accelerator.report()) != planned


def take_much():
    torch.empty(64 * MIB, dtype=torch.uint8)


def test_going_over_is_torchs_error_and_binds_nobody_else():
    accelerator = accelerate(blockless(), memory_budget="4MiB")
    with accelerator.scope():
        with pytest.raises(torch.OutOfMemoryError, match=r"memory budget is 4\.00 MiB"):
            take_much()
        child = multiprocessing.get_context("fork").Process(target=take_much)
        child.start()
        child.join()
    assert child.exitcode == 0
    take_much()


def test_unfreezing_layers_is_planned_for():
    model = wide().requires_grad_(False)
    model.head.requires_grad_(True)
    accelerator = accelerate(model, adamw(model), memory_budget="16MiB")
    accelerator.step(SHORT[0], classify)
    assert not accelerator.plan.offload_optimizer
    model.requires_grad_(True)
    accelerator.step(SHORT[0], classify)
    assert accelerator.plan.offload_optimizer


def test_options_that_need_a_budget_say_so():
    assert "split_batch and spill_dir are not used" in accelerate(tall(), split_batch=True).report()
    with pytest.raises(ValueError, match="no memory_budget"):
        accelerate(tall()).plan_for(SHORT[0], classify)


def tiers(run):
    state = [each["exp_avg"] for each in run.optimizer.state.values()]
    return [is_on_disk(each) for each in (*run.model.parameters(), *state)]


@pytest.mark.parametrize("budget", [6 * MIB, 26 * MIB, 50 * MIB])
def test_a_checkpoint_is_saved_and_loaded_within_the_budget_and_to_the_same_tiers(budget, tmp_path):
    options = {"memory_budget": budget, "grad_accum_steps": 2}
    unbroken, second = Run(wide(), SHORT, **options), Run(wide(), SHORT[:2], **options)
    first = Run(wide(), SHORT[:3], **options)
    before = stoker.pool_stats().live_bytes
    stoker.reset_pool_peak()
    first.accelerator.save(tmp_path)
    assert stoker.pool_stats().peak_bytes - before < MIB
    second.accelerator.load(tmp_path)
    assert tiers(second) == tiers(first)
    second.accelerator.step(SHORT[3], classify)
    assert_identical(second.results()[1:3], unbroken.results()[1:3])

    model = wide()
    free = accelerate(model, adamw(model), grad_accum_steps=2)
    free.load(tmp_path)
    free.step(SHORT[3], classify)
    assert_identical(model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize(
    ("build", "batches", "options"),
    [
        (wide, SHORT, {"memory_budget": "6MiB"}),
        (tall, texts(), {"memory_budget": "2MiB", "split_batch": True}),
    ],
)
def test_a_trainer_validates_saves_and_resumes_under_a_budget(build, batches, options, tmp_path):
    def fit(epochs, name):
        model = build()
        trainer = stoker.Trainer(
            model,
            adamw(model),
            batches,
            batches,
            forward_fn=classify,
            ema=stoker.EMA(model, 0.5),
            epochs=epochs,
            run_dir=tmp_path / name,
            checkpoint_path=tmp_path / f"{name}.pt",
            device="cpu",
            config=stoker.AcceleratorConfig(dtype="fp32", verbose=False, **options),
        )
        history = trainer.fit()
        return history, model.state_dict(), torch.load(tmp_path / f"{name}.pt")

    fit(1, "broken")
    assert_identical(fit(2, "broken"), fit(2, "whole"))


def test_a_full_spill_disk_is_a_clear_error_and_harms_nothing(tmp_path):
    result = run_python(
        f"""
        import os, resource
        from budgets import *
        from support import assert_identical, snapshot

        batches = texts(2, 2, 8)
        run = Run(wide(), batches)
        run.accelerator.save("{tmp_path}/saved")
        model = wide()
        spill = "{tmp_path}/spill"
        accelerator = accelerate(model, adamw(model), memory_budget="6MiB", spill_dir=spill)
        before = snapshot(model)
        for room in (14, 24):  # Full in the backward pass, and then in the update.
            resource.setrlimit(resource.RLIMIT_FSIZE, (room * MIB, -1))
            try:
                accelerator.step(batches[0], classify)
            except OSError as error:
                print(error.errno, error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert_identical(snapshot(model), before)
        accelerator.load("{tmp_path}/saved")
        assert_identical(snapshot(model), snapshot(run.model))
        assert os.listdir("{tmp_path}/spill") == []
        assert any(name.startswith("{tmp_path}/spill/") for *_, name in spill_files())
        """,
        PYTHONPATH=str(HELPERS),
    )
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == 2
    for line in lines:
        assert line.startswith(str(errno.EFBIG))
        assert "spill_dir" in line
        assert f"'{tmp_path}/spill'" in line


def test_a_spill_dir_that_cannot_be_used_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        accelerate(tall(), memory_budget="1GiB", spill_dir=tmp_path / "file")
