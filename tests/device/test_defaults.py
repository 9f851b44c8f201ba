"""With no options, a script that trains in plain PyTorch on a GPU trains, and starts at once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, assert_close, in_new_process, on_cpu
from support import assert_near, classify, labelled, small_mlp
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset

import stoker


def accelerate(model, optimizer=None, loader=None, **options):
    optimizer = optimizer or optim.SGD(model.parameters(), 0.1)
    return stoker.Accelerator(
        model, optimizer, loader, stoker.AcceleratorConfig(**options) if options else None
    )


@pytest.mark.parametrize("tunes", [False, True])
def test_nothing_is_compiled_or_tuned_unasked(tunes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", tunes)
    accelerator = accelerate(small_mlp(), dtype="auto")
    with accelerator.scope():
        assert torch.backends.cudnn.benchmark == tunes
    assert accelerator.report().features["compile"] == "off"
    named = accelerate(small_mlp(), compile_mode="default").report()
    assert named.features["compile"].startswith("default")


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_resume_says_what_it_needs_to_be_exact(deterministic, tmp_path, capfd):
    accelerator = accelerate(small_mlp(), deterministic=deterministic)
    accelerator.save(tmp_path)
    accelerator.load(tmp_path)
    for text in (capfd.readouterr().out, accelerator.report().features["resuming"]):
        assert ("train with deterministic=True" in text) != deterministic


def stepped_once(kind):
    def make(parameters):
        twin = small_mlp()
        earlier, optimizer = kind(twin.parameters()), kind(parameters)
        classify(twin, (torch.ones(2, 12), torch.arange(2))).backward()
        earlier.step()
        optimizer.load_state_dict(earlier.state_dict())
        return optimizer

    return make


@pytest.mark.parametrize(
    "make", [optim.Adagrad, *map(stepped_once, (optim.AdamW, optim.NAdam, optim.ASGD, optim.Rprop))]
)
def test_an_optimizers_state_follows_its_weights(make):
    model, batches = small_mlp(), labelled(2)
    plain, optimizers = copy.deepcopy(model), []
    for each in (model, plain):
        torch.manual_seed(1)
        optimizers.append(make(each.parameters()))
    accelerator = accelerate(model, optimizers[0], max_grad_norm=0)
    for batch in batches:
        accelerator.step(batch, classify)
        classify(plain, batch).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert_close(on_cpu(model), plain.state_dict())


IN_FP32 = {
    "bce": lambda y: F.binary_cross_entropy(y.sigmoid(), torch.ones(y.shape, device=y.device)),
    "fft": lambda y: torch.fft.rfft(y).abs().mean(),
    "complex": lambda y: torch.view_as_complex(y.unflatten(1, (-1, 2))).abs().mean(),
    "polar": lambda y: y.mean() + torch.polar(y.abs(), y).detach().abs().mean(),
    "slogdet": lambda y: torch.linalg.slogdet(y + 4 * torch.eye(8, device=y.device).to(y))[1],
    "svd": lambda y: torch.linalg.svdvals(y).sum(),
    "quantile": lambda y: y.quantile(0.7),
    "histogram": lambda y: y.mean() + y.detach().histc(3).sum(),
    "special": lambda y: torch.special.log_ndtr(y).mean(),
}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("name", IN_FP32)
def test_an_op_that_autocast_bans_or_lacks_runs_in_fp32(name, dtype):
    model, batch = nn.Linear(8, 8), torch.randn(8, 8)
    expected = IN_FP32[name](model(batch)).detach()
    accelerator = accelerate(model, dtype=dtype)
    loss = accelerator.step(batch, lambda model, batch: IN_FP32[name](model(batch)))
    assert_near(loss.cpu(), expected, 2e-2, floor=1)


def test_a_scripts_own_autocast_keeps_torchs_rules():
    halves = torch.full((2,), 0.5, device=DEVICE)
    with accelerate(small_mlp()).scope(), torch.autocast(DEVICE.type, torch.bfloat16):
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(halves, halves)
        assert torch.special.expit(halves.bfloat16()).dtype == torch.bfloat16


def recur(cell, state):
    with torch.no_grad():  # torch's own cache would cut the weight off here.
        first = cell(state)
    for _ in range(40):
        state = cell(state).tanh()
    return (state.float() + first).square().mean()


def test_the_uses_of_a_weight_share_one_cast():
    cell, batch = nn.Linear(256, 256), torch.randn(2, 256)
    plain = copy.deepcopy(cell)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        recur(plain, batch).backward()
    accelerator = accelerate(cell, dtype="bf16")
    with accelerator.scope():
        recur(cell, batch.to(DEVICE))  # cuBLAS takes its workspace.
        before = torch.accelerator.memory_allocated()
        loss = recur(cell, batch.to(DEVICE))
    assert torch.accelerator.memory_allocated() - before < cell.weight.nbytes
    loss.backward()
    assert_near(cell.weight.grad.cpu(), plain.weight.grad, 3e-2)


def test_a_shared_cast_is_still_a_copy_of_the_weight_as_it_is_now():
    layer = nn.Linear(8, 8)
    with accelerate(layer, dtype="bf16").scope():
        first, second = layer.weight.bfloat16(), layer.weight.bfloat16()
        expected = layer.weight.detach().bfloat16()
        first.zero_()
        assert torch.equal(second, expected)
        assert torch.equal(third := layer.weight.bfloat16(), expected)
        layer.weight.detach().mul_(2)
        assert torch.equal(layer.weight.bfloat16(), 2 * third)


def test_python_knows_of_the_gpu_before_a_seed_or_a_step_needs_it():
    in_new_process("""
        module = torch.get_device_module(device)
        assert not module.is_initialized()
        model = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(8)])
        stoker.RAMVRAMModel(model, device)
        assert module.is_initialized()
    """)


def test_backward_sees_the_context_variables_that_a_plain_one_would():
    seen = []

    def forward(model, batch):
        loss = classify(model, batch)
        loss.register_hook(lambda _: seen.append(torch._C._is_key_in_tls("context")))
        return loss

    model, batch = small_mlp().to(DEVICE), [each.to(DEVICE) for each in labelled(1)[0]]
    forward(model, batch).backward()
    accelerate(model).step(batch, forward)
    assert seen[0] == seen[1]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def unusual(rows):
    whole = torch.stack(rows)
    return {"plain": whole, "sparse": whole.to_sparse(), "expanded": whole[0].expand(2, -1)}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [list, Stream])
def test_only_what_can_be_pinned_is(kind, workers):
    rows = list(torch.randn(8, 3))
    loader = DataLoader(kind(rows), 4, collate_fn=unusual, num_workers=workers)
    with torch.sparse.check_sparse_tensor_invariants():
        batches = list(accelerate(small_mlp(), loader=loader).dataloader)
    assert torch.equal(torch.cat([batch["plain"] for batch in batches]), torch.stack(rows))
    assert all(batch["plain"].is_pinned() and batch["sparse"].is_sparse for batch in batches)
    assert batches[0]["expanded"].stride() == (0, 1)


class Moving:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((3,), float(index)).to(DEVICE)


@pytest.mark.parametrize("workers", [-1, "auto"])
def test_a_data_set_may_use_the_gpu(workers):
    loader = DataLoader(Moving(), 2)
    accelerator = accelerate(small_mlp(), loader=loader, num_workers=workers)
    for _ in range(2):
        assert [batch[0, 0].item() for batch in accelerator.dataloader] == [0, 2, 4, 6]
    assert "no workers" in accelerator.report().features["loader"]
