import copy
import io
import multiprocessing
import random
from collections import OrderedDict

import pytest
import torch
from budgets import MIB, Run, adamw, blockless, convolutional, is_on_disk, texts, wide
from support import (
    accelerate,
    assert_identical,
    classify,
    labelled,
    scrambled,
)
from torch import nn

import stoker


def test_the_store_evicts_the_least_recently_used(tmp_path):
    """Against a plain model of it, over random operations."""
    chance, limit = random.Random(0), 40_000
    store = stoker.RAMVRAM("cpu", budget=limit, spill_dir=tmp_path)
    values, present = {}, OrderedDict()

    def use(key):
        present.pop(key, None)
        while sum(present.values()) + values[key].nbytes > limit:
            present.popitem(last=False)
        present[key] = values[key].nbytes

    for _ in range(600):
        key = chance.choice(list(values)) if values else None
        action = chance.choice(["store", "get", "get", "offload", "oldest", "remove"])
        if action == "store" or key is None:
            tensor = scrambled(chance, chance.randint(1, 40), chance.randint(1, 60))
            tensor = tensor.to(chance.choice([torch.float32, torch.bfloat16, torch.int64]))
            values[key := store.store(tensor)] = tensor
            use(key)
        elif action == "get":
            assert_identical(store.get(key), values[key])
            values[key] = store.get(key).add_(1).clone()
            use(key)
        elif action == "oldest":
            assert store.offload_oldest() == (present.popitem(last=False)[0] if present else None)
        else:
            getattr(store, action)(key)
            present.pop(key, None)
            if action == "remove":
                del values[key]
        stats = store.stats()
        assert (stats["on_device"], stats["device_bytes"]) == (len(present), sum(present.values()))
        assert stats["offloaded"] == len(values) - len(present)
    assert store.usage() == pytest.approx(100 * sum(present.values()) / limit)
    assert str(tmp_path) in store.report()
    assert not list(tmp_path.iterdir())
    store.clear()
    assert store.stats()["offloaded_bytes"] == store.usage() == 0


def test_the_stores_limit_is_real():
    store = stoker.RAMVRAM("cpu", budget="3MiB")
    before = stoker.pool_stats().live_bytes
    keys = [store.store(torch.full((MIB // 4,), float(i))) for i in range(20)]
    large = store.store(torch.ones(MIB))
    assert stoker.pool_stats().live_bytes - before == 3 * MIB
    assert [store.restore(key)[-1].item() for key in keys] == list(range(20))
    with pytest.raises(torch.OutOfMemoryError, match=r"limit is 3\.00 MiB"):
        store.get(large)


@pytest.mark.parametrize(
    "tensor",
    [torch.tensor(3.0), torch.empty(0, 3), torch.ones(3).expand(4, 3), torch.tensor([1j]).conj()],
)
def test_odd_tensors_come_back(tensor):
    store = stoker.RAMVRAM("cpu")
    store.offload(key := store.store(tensor))
    assert_identical(store.get(key), tensor)


def test_bad_arguments():
    with pytest.raises(KeyError, match="id 5"):
        stoker.RAMVRAM("cpu").get(5)
    with pytest.raises(TypeError, match="dense"):
        stoker.RAMVRAM("cpu").store(torch.eye(3).to_sparse())
    with pytest.raises(ValueError, match=r"max_vram_percent .* 150"):
        stoker.RAMVRAM("cpu", 150)
    with pytest.raises(ValueError, match="cuda:77"):
        stoker.RAMVRAMModel(wide(), "cuda:77")
    with pytest.raises(ValueError, match=r"largest weight .* more than '1152KiB'"):
        stoker.RAMVRAMModel(wide(), "cpu", budget="1MiB")


def plain_loop(model, batches, make_optimizer):
    optimizer = make_optimizer(model)
    torch.manual_seed(3)
    for batch in batches:
        for _ in range(2):
            classify(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model.eval()(batches[0][0]), model.state_dict(), optimizer


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.cell, self.head = nn.LSTM(12, 96, 2, batch_first=True), nn.Linear(96, 5)
        self.gain = nn.Parameter(torch.ones(96, 96))

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1] @ self.gain.T.to(x.dtype).contiguous())


@pytest.mark.parametrize(
    "make_optimizer",
    [
        adamw,
        lambda model: torch.optim.AdamW(model.parameters(), fused=True),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True),
        lambda model: stoker.Lion(model.parameters()),
    ],
)
@pytest.mark.parametrize(
    ("build", "batches", "budget"),
    [
        (wide, texts(3, 2, 8), 6 * MIB),
        (blockless, labelled(3, (4096, 64)), 6 * MIB),
        (convolutional, labelled(3, (8, 3, 32, 32)), 8 * MIB),
        (Recurrent, labelled(3, (4, 7, 12)), 4 * MIB),
    ],
)
def test_any_module_trains_as_it_would_in_memory(build, batches, budget, make_optimizer):
    expected = plain_loop(build(), batches, make_optimizer)
    model = stoker.RAMVRAMModel(build(), "cpu", budget=budget)
    before = stoker.pool_stats().live_bytes
    stoker.reset_pool_peak()
    *results, optimizer = plain_loop(model, batches, make_optimizer)
    assert stoker.pool_stats().peak_bytes - before <= budget
    torch.testing.assert_close(results, list(expected[:2]), rtol=1e-6, atol=1e-7)
    state = [each for group in optimizer.state.values() for each in group.values()]
    assert all(is_on_disk(each) for each in (*model.parameters(), *state) if each.nbytes >= 4096)
    assert "of which 0 B" not in model.report()


@pytest.mark.parametrize("when", ["forward", "full_backward"])
def test_the_models_limit_holds_in_forward_and_in_backward(when):
    def take_much(*_):
        torch.empty(2 * MIB)

    model = stoker.RAMVRAMModel(blockless(), "cpu", budget="7MiB")
    hook = getattr(model.get_model()[4], f"register_{when}_hook")(take_much)
    with hook, pytest.raises(torch.OutOfMemoryError, match=r"7\.00 MiB"):
        model(torch.randn(10, 64)).sum().backward()
    torch.empty(20 * MIB)
    model(torch.randn(10, 64)).sum().backward()


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_an_accelerator_trains_it_and_its_checkpoint_fits_the_bare_model(budget, tmp_path):
    batches = texts(3, 2, 8)
    run = Run(stoker.RAMVRAMModel(wide(), "cpu", budget="6MiB"), batches, memory_budget=budget)
    assert_identical(run.results(), Run(wide(), batches).results())
    assert is_on_disk(run.model.get_model().words.weight)
    run.accelerator.save(tmp_path)
    bare = wide()
    accelerate(bare, adamw(bare)).load(tmp_path)
    assert_identical(bare.state_dict(), run.model.state_dict())


def test_it_saves_and_loads_as_a_part_of_a_larger_model():
    whole = nn.Sequential(stoker.RAMVRAMModel(nn.Linear(64, 64), "cpu"), nn.Linear(64, 2)).to("cpu")
    plain = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    whole.load_state_dict(plain.state_dict())
    assert_identical(whole.state_dict(), plain.state_dict())
    assert is_on_disk(whole[0].get_model().weight)


def drop(holder):
    holder.clear()
    stoker.empty_cache()
    stoker.RAMVRAMModel(nn.Linear(900, 900), "cpu")


def test_offloaded_weights_are_ordinary_tensors_to_other_code():
    expected, holder = wide(), [stoker.RAMVRAMModel(wide(), "cpu")]
    child = multiprocessing.get_context("fork").Process(target=drop, args=(holder,))
    child.start()
    child.join()
    assert child.exitcode == 0
    model, file = holder[0].get_model(), io.BytesIO()
    holder[0].load_state_dict(expected.state_dict())
    with pytest.raises(ValueError, match="cannot move to meta"):
        holder.pop().to("meta")
    torch.save(model.state_dict(), file)
    file.seek(0)
    for state in (torch.load(file), copy.deepcopy(model).state_dict(), model.state_dict()):
        assert_identical(state, expected.state_dict())
    assert (model.words.weight.detach().numpy() == expected.words.weight.detach().numpy()).all()
    assert_identical(model.double().state_dict(), expected.double().state_dict())
