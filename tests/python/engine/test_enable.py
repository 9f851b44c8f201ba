"""`stoker.enable()`: the kernels, in a program that opens no scope."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from budgets import convolutional, is_on_disk, tall, texts, wide
from support import assert_identical, assert_near, classify, labelled, routed, run_python, small_mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import stoker


def gradients(model, batch, forward=classify):
    model.zero_grad()
    torch.manual_seed(5)
    forward(model, batch).backward()
    return [each.grad for each in model.parameters() if each.grad is not None]


def assert_all_near(ours, expected, tolerance):
    floor = max(each.abs().max().item() for each in expected)
    for got, wanted in zip(ours, expected, strict=True):
        assert_near(got, wanted, tolerance, floor)


def matmuls_of(enabled):
    return sum(use.taken for op, use in enabled.report().ops.items() if op in ("mm", "addmm"))


def multiply():
    return torch.ones(64, 64) @ torch.ones(64, 64)


def images():
    return torch.randn(4, 3, 16, 16), torch.randint(5, (4,))


def test_results_and_random_state_are_torchs_and_afterwards_its_very_bits():
    model, (batch,) = tall(), texts(1)
    expected, state = gradients(model, batch), torch.get_rng_state()
    with stoker.enable() as enabled:
        assert_all_near(gradients(model, batch), expected, 1e-5)
    assert torch.get_rng_state().equal(state)
    taken = {op for op, use in enabled.report().ops.items() if use.taken}
    assert {"dropout", "scaled_dot_product_attention", "mm"} <= taken
    assert_identical(gradients(model, batch), expected)


def test_it_lasts_until_every_call_is_disabled_and_each_reports_its_own_time():
    first = stoker.enable()
    multiply()
    with stoker.enable() as second:
        multiply()
    second.disable()
    multiply()
    first.disable()
    multiply()
    assert (matmuls_of(first), matmuls_of(second)) == (3, 2)


@pytest.mark.slow
def test_the_result_need_not_be_kept():
    source = """
        import gc, stoker, torch
        stoker.enable()
        gc.collect()
        with stoker.enable() as watching:
            pass
        torch.ones(64, 64) @ torch.ones(64, 64)
        print(watching.report().ops["mm"].taken)
    """
    done = run_python(source)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


def test_it_holds_in_threads_that_began_before_and_after():
    with ThreadPoolExecutor(1) as early:
        early.submit(multiply).result()
        with stoker.enable() as enabled, ThreadPoolExecutor(1) as late:
            for pool in (early, late):
                pool.submit(multiply).result()
        early.submit(multiply).result()
    assert matmuls_of(enabled) == 2


def test_threads_train_rightly_while_it_is_switched_on_and_off():
    model, batch, is_over = convolutional(nn.SiLU), images(), threading.Event()
    expected = gradients(model, batch)

    def switch():
        while not is_over.wait(0.001):
            with stoker.enable():
                is_over.wait(0.002)

    def train(own):
        for _ in range(15):
            assert_all_near(gradients(own, batch), expected, 1e-4)

    with ThreadPoolExecutor(3) as pool:
        switching = pool.submit(switch)
        try:
            list(pool.map(train, [copy.deepcopy(model) for _ in range(2)]))
        finally:
            is_over.set()
        switching.result()


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("forward_is_enabled", [False, True])
def test_a_checkpointed_block_is_recomputed_as_it_first_ran(forward_is_enabled, in_thread):
    model, (batch,) = tall(depth=1), texts(1)
    expected = gradients(model, batch)

    def forward():
        torch.manual_seed(5)
        return checkpoint(classify, model, batch, use_reentrant=False)

    model.zero_grad()
    enabled = stoker.enable() if forward_is_enabled else None
    with ThreadPoolExecutor(1) as pool:
        loss = pool.submit(forward).result() if in_thread else forward()
    enabled = enabled.disable() if enabled else stoker.enable()
    loss.backward()
    if enabled:
        enabled.disable()
    assert_all_near([p.grad for p in model.parameters() if p.grad is not None], expected, 1e-5)


def test_the_scripts_own_autocast_decides_the_precision():
    model, (batch,) = small_mlp(), labelled(1, shape=(64, 12))

    def forward(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(batch[0])
            assert logits.dtype == torch.bfloat16
            return F.cross_entropy(logits, batch[1])

    expected = gradients(model, batch, forward)
    with stoker.enable():
        assert_all_near(gradients(model, batch, forward), expected, 2**-6)
        assert model(batch[0]).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's, of any input with a graph.
def test_compiled_models_and_optimizers_train_as_before():
    batches = [images() for _ in range(3)]

    def train(wrap):
        torch.manual_seed(0)
        stem, body = nn.Conv2d(3, 16, 3), nn.Sequential(nn.Conv2d(16, 16, 3), nn.GELU())
        model = nn.Sequential(stem, wrap(body), nn.Flatten(), nn.Linear(16 * 144, 5))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        step = wrap(optimizer.step, backend="eager")
        for batch in batches:
            gradients(model, batch)
            step()
        return list(model.parameters())

    expected = train(lambda plain, **_: plain)
    with stoker.enable() as enabled:
        assert_all_near(train(torch.compile), expected, 1e-5)
    assert matmuls_of(enabled) > 0


def test_the_hosts_know_the_pools_refusal_for_running_out_of_memory():
    from accelerate.utils.memory import should_reduce_batch_size

    with stoker.enable(), pytest.raises(torch.OutOfMemoryError) as refusal:
        torch.empty(2**50)
    assert should_reduce_batch_size(refusal.value)


def test_a_scope_of_the_threads_own_wins():
    model, (batch,) = tall(), texts(1)
    expected = gradients(model, batch)
    with stoker.enable() as enabled, routed(kernels=False):
        assert_identical(gradients(model, batch), expected)
    assert not enabled.report().ops


def test_an_offloaded_model_keeps_its_optimizers_state_beside_it():
    model, (batch,) = wide(), texts(1, rows=2, length=8)
    expected = gradients(copy.deepcopy(model), batch)
    with stoker.enable() as enabled:
        offloaded = stoker.RAMVRAMModel(model, "cpu", budget="8MiB")
        optimizer = torch.optim.AdamW(offloaded.parameters())
        assert_all_near(gradients(offloaded, batch), expected, 1e-5)
        optimizer.step()
    assert is_on_disk(optimizer.state[model.blocks[1].up.weight]["exp_avg"])
    assert matmuls_of(enabled) > 0


def test_verify_still_compares_with_plain_torch():
    model = small_mlp()
    arguments = model, torch.optim.AdamW, labelled(3, (64, 12)), classify
    with stoker.enable() as enabled:
        assert stoker.verify(*arguments).ok
    assert not enabled.report().ops


@pytest.mark.slow
def test_a_bad_instruction_set_is_refused_with_nothing_enabled():
    source = """
        import sys, stoker
        own = sys.modules["torch.optim.adam"].adam
        try:
            stoker.enable()
        except ValueError as error:
            print(error, sys.modules["torch.optim.adam"].adam is own)
    """
    said = run_python(source, STOKER_CPU="abacus").stdout
    assert "abacus" in said
    assert said.endswith("True\n")
