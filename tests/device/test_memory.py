import pytest
import torch
from budgets import MIB, blockless, convolutional, is_on_disk, tall, texts, wide
from devices import DEVICE, accelerate, assert_close, counters, on_cpu, only_stand_in
from support import classify, labelled

import stoker

CASES = {
    "tall": (lambda: tall(dropout=0.0), texts(), 16 * MIB),
    "wide": (lambda: wide(dropout=0.0), texts(4, 2, 8), 5 * MIB),
    # At ReLU's kink, a device's other order of sums changes a gradient by far more than rounding.
    "convolutional": (lambda: convolutional(torch.nn.ELU), labelled(4, (16, 3, 32, 32)), 14 * MIB),
    "blockless": (blockless, labelled(4, (4096, 64)), 8 * MIB),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def plain_weights(build, batches, window=1):
    model = build()
    optimizer = sgd(model)
    for number, batch in enumerate(batches, 1):
        (classify(model, batch) / window).backward()
        if number % window == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def trained(build, batches, **options):
    tracker = stoker.MemoryTracker()
    tracker.start()
    before = tracker.stop()["peak_mb"]
    tracker.start()
    model = build()
    accelerator = accelerate(model, sgd(model), max_grad_norm=0, **options)
    for batch in batches:
        accelerator.step(batch, classify)
    return accelerator, (tracker.stop()["peak_mb"] - before) * MIB


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_predicted(case):
    build, batches, _ = CASES[case]
    accelerator, peak = trained(build, batches, memory_budget="100%")
    assert accelerator.device == DEVICE
    # The plan leaves room for a copy of the gradients, which some optimizers make on a GPU.
    spare = accelerator.plan.parts["weights"]
    assert 0.97 * peak < accelerator.plan.peak_bytes < 1.03 * peak + spare


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_a_budget_is_kept_from_the_start(case, window):
    build, batches, budget = CASES[case]
    accelerator, peak = trained(build, batches, memory_budget=budget, grad_accum_steps=window)
    assert "cheapest plan" in accelerator.plan.reason
    assert peak <= budget
    assert_close(on_cpu(accelerator.model), plain_weights(build, batches, window))


def test_offloaded_state_resumes(tmp_path):
    build, batches, budget = CASES["wide"]
    trained(build, batches[:2], memory_budget=budget)[0].save(tmp_path)
    for other_budget in (budget, "100%", None):
        accelerator, _ = trained(build, [], memory_budget=other_budget)
        accelerator.load(tmp_path)
        for batch in batches[2:]:
            accelerator.step(batch, classify)
        assert accelerator.model.words.weight.is_cpu == (other_budget == budget)
        assert_close(on_cpu(accelerator.model), plain_weights(build, batches))


@only_stand_in
@pytest.mark.parametrize("case", ["tall", "wide"])
def test_a_device_that_has_less_than_the_budget_is_recovered_from(case):
    build, batches, _ = CASES[case]
    accelerator, peak = trained(build, batches[:1], memory_budget="500MiB", grad_accum_steps=2)
    torch.ops.stand_in.set_capacity(int(peak * 0.8) if case == "tall" else int(peak) + 4096)
    try:
        for batch in batches[1:]:
            accelerator.step(batch, classify)
    finally:
        torch.ops.stand_in.set_capacity(2**30)
    assert "Recovered" in accelerator.report()
    assert_close(on_cpu(accelerator.model), plain_weights(build, batches, 2))


@pytest.mark.parametrize("ram_budget", [None, "2MiB"])
@pytest.mark.parametrize("case", ["wide", "convolutional", "blockless"])
def test_a_model_visits_the_device_from_ram_or_the_disk(case, ram_budget, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    build, batches, budget = CASES[case]
    model = stoker.RAMVRAMModel(build(), DEVICE, budget=budget, ram_budget=ram_budget)
    optimizer = sgd(model)
    for inputs, labels in batches:
        classify(model, (inputs, labels.to(DEVICE))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert all(weight.is_cpu for weight in model.parameters())
    assert any(map(is_on_disk, model.parameters())) == (case == "wide" and ram_budget is not None)
    assert_close(on_cpu(model), plain_weights(build, batches))


@only_stand_in
def test_each_weight_crosses_as_often_as_it_must_and_mostly_ahead():
    model, (inputs, _) = blockless(), labelled(1, (8, 64))[0]
    size = stoker.estimate_model_memory(model)
    model, inputs = stoker.RAMVRAMModel(model, DEVICE), inputs.to(DEVICE)
    model(inputs).sum().backward()
    before = counters()
    model(inputs).sum().backward()
    moved = {name: count - before[name] for name, count in counters().items()}
    assert 1.8 * size < moved["in"] <= 2 * size
    assert moved["out"] == size
    assert moved["on_side_streams"] > 0.9 * moved["in"]
    assert moved["live"] == 0


@only_stand_in
@pytest.mark.parametrize("pin_memory", [True, False])
def test_little_more_is_pinned_than_is_offloaded(pin_memory):
    store, before = stoker.RAMVRAM(DEVICE, pin_memory=pin_memory), counters()
    values = torch.arange(129 * MIB // 4, dtype=torch.int32)
    store.offload(key := store.store(values))
    assert counters()["live"] == before["live"]
    assert counters()["pinned"] - before["pinned"] == (129 * MIB if pin_memory else 0)
    assert store.get(key).device == DEVICE
    assert torch.equal(store.get(key).cpu(), values)


@pytest.mark.parametrize("ranks", [1, 2**30])
def test_the_ranks_of_a_machine_share_its_free_ram(ranks, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    model = stoker.RAMVRAMModel(wide(), DEVICE)
    assert any(map(is_on_disk, model.parameters())) == (ranks > 1)


def test_the_devices_memory_is_known():
    memory = stoker.detect_memory().device
    assert memory.device == DEVICE
    assert memory.total_bytes == torch.accelerator.get_memory_info()[1]
    assert 0 < memory.free_bytes <= memory.total_bytes


def test_the_weights_make_way_for_an_evaluation_that_does_not_fit():
    build, batches, _ = CASES["wide"]
    accelerator, peak = trained(build, batches[:2], memory_budget="100%")
    accelerator, _ = trained(build, batches[:2], memory_budget=int(1.4 * peak))
    assert not accelerator.plan.offload_weights

    def forward(model, batch):
        ballast = torch.zeros(int(peak), dtype=torch.uint8, device=DEVICE)
        return classify(model, batch) + ballast[0]

    expected = accelerator.evaluate(batches[0], classify)
    assert_close(accelerator.evaluate(batches[0], forward).cpu(), expected.cpu())
    assert "Offloaded 1 evaluations" in accelerator.report()
    for batch in batches[2:]:
        accelerator.step(batch, classify)
    assert_close(on_cpu(accelerator.model), plain_weights(build, batches))
