"""compile=True on a GPU: by Inductor on a real one, and by CUDA graphs' rules on the stand-in."""

import copy

import pytest
import torch
import torch.nn.functional as F
from budgets import tall, texts
from devices import DEVICE, IS_STAND_IN, accelerate, assert_close, on_cpu, waits
from language import Language, in_float64, own_loss, padded, sgd
from stand_in_graphs import Graphs
from support import Weights, assert_near, classify
from torch import nn, optim

import stoker

# Inductor has advice to give.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    torch._dynamo.reset()
    return Graphs(monkeypatch) if IS_STAND_IN else None


def compiled(model, optimizer, mode="reduce-overhead", **options):
    return accelerate(model, optimizer, compile=True, compile_mode=mode, max_grad_norm=0, **options)


def state_of(accelerator):
    state = accelerator.report().features["compile"]
    assert "eagerly" not in state
    return state


def recordings(graphs):
    """How many CUDA graphs there are."""
    if IS_STAND_IN:
        return len(graphs.recordings)
    nodes = list(torch._inductor.cudagraph_trees.get_manager(0).get_roots())
    for node in nodes:
        nodes += [child for children in node.children.values() for child in children]
    return len(nodes)


def test_cuda_graphs_with_four_micro_gradients():
    model, losses = Weights(torch.zeros(3)), []
    accelerator = compiled(model, optim.SGD(model.parameters(), lr=1.0), grad_accum_steps=4)
    for gradient in [1.0, 2.0, 3.0, 4.0] * 3:
        batch = torch.full((3,), gradient)
        losses.append(accelerator.step(batch, lambda model, x: (model.values[0] * x).sum()))
    assert state_of(accelerator).endswith("graphs compiled: 1")
    assert model.values[0].tolist() == [-7.5] * 3
    assert [loss.item() for loss in losses[3:6]] == [0.0, -7.5, -15.0]


class Keeping(nn.Module):
    """It keeps a table from its first use, a state with a view of that, and its latest loss."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 1)
        self.table = self.state = self.first_row = self.loss = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.linspace(1, 2, 8, device=x.device)
        x = self.body(x * self.table).tanh()
        x = x if self.state is None else x + self.state / 2
        self.state = x.detach() * 1
        self.first_row = self.state[0]
        loss = self.head(x).square().mean()
        self.loss = loss.detach()
        return loss


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_what_a_script_keeps_outlives_the_graph_that_made_it(mode):
    model, batches = Keeping(), torch.randn(8, 4, 8)
    plain = copy.deepcopy(model)
    optimizer, expected, kept = sgd(plain.head), [], []
    for number, batch in enumerate(batches, 1):
        (plain(batch) / 2).backward()
        expected.append(plain.loss)
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
    accelerator = compiled(model, sgd(model.head), mode, grad_accum_steps=2)
    for batch in batches:
        accelerator.step(batch, lambda model, batch: model(batch))
        kept.append(model.loss)
    state_of(accelerator)
    assert_close(torch.stack(kept).cpu(), torch.stack(expected))
    assert_near(model.body.weight.grad.cpu(), 2 * plain.body.weight.grad, 1e-4)
    assert model.state.zero_().sum() == model.first_row.abs().sum()


def test_changing_shapes_record_no_further_graphs(graphs):
    model = nn.Linear(8, 1)
    accelerator = compiled(model, sgd(model))
    for rows in [3, 3, *range(3, 12), 5, 5, 5]:
        accelerator.step(torch.randn(rows, 8), lambda model, batch: model(batch).tanh().mean())
    assert recordings(graphs) == 2  # Forward and backward, of the first shape.
    assert "no CUDA graphs where shapes change" in state_of(accelerator)


@pytest.mark.parametrize("recomputes", [False, True])
def test_compiled_steps_of_changing_shape_equal_eager_ones(recomputes):
    batches = [texts(1, rows, 16)[0] for rows in (4, 4, 4, 6, 3, 4)]
    models = [tall(depth=2, dropout=0.0) for _ in range(2)]
    options = {"gradient_checkpointing": recomputes, "grad_accum_steps": 2}
    for model, build in zip(models, (compiled, accelerate), strict=True):
        extra = {"max_grad_norm": 0} if build is accelerate else {}
        accelerator = build(model, optim.SGD(model.parameters(), lr=0.05), **options, **extra)
        for batch in batches:
            accelerator.step(batch, classify)
        state_of(accelerator)
    assert_close(on_cpu(models[0]), on_cpu(models[1]))


def with_logits(model, batch):
    logits = model.logits(batch["ids"])
    return {"loss": F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:]), "logits": logits}


@pytest.mark.parametrize(
    ("forward", "lengths"), [(with_logits, [40] * 8), (own_loss, [40, 40, 40, 57, 57, 33, 40, 40])]
)
def test_a_compiled_step_stores_no_logits_skips_ignored_rows_and_waits_once(
    forward, lengths, graphs
):
    model, batches = Language(), padded(lengths)
    expected = in_float64(model, batches, window=2)
    accelerator = compiled(model, sgd(model), grad_accum_steps=2)
    for batch in batches[:-1]:
        accelerator.step(batch, forward)
    last = {name: each.to(DEVICE) for name, each in batches[-1].items()}
    with waits() as seen:
        accelerator.step(last, forward)
    assert (len(seen), recordings(graphs)) == (1, 2)
    assert "Stoker runs the head and its loss" in state_of(accelerator)
    assert_close(on_cpu(model), expected)
    ignored = sum((batch["labels"][:, 1:] < 0).sum().item() for batch in batches)
    assert accelerator.report().work["ignored_logits"] == 3 * ignored * model.head.weight.numel()


def test_a_head_keeps_the_scripts_own_autocast():
    def forward(model, batch):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return with_logits(model, batch)

    model = Language()
    accelerator = compiled(model, sgd(model), "default")
    accelerator.step(padded([40])[0], forward)
    assert "Stoker runs the head and its loss" in state_of(accelerator)
    assert accelerator.last_output["logits"].dtype == torch.bfloat16
    assert not torch.is_autocast_enabled(DEVICE.type)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_quantised_layers_stay_in_one_graph(dtype):
    def trained(build):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(12, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5))
        stoker.quant.quantize_frozen(model[1:].requires_grad_(False), "nf4")
        accelerator = build(model, sgd(model[0]), dtype=dtype)
        for inputs in torch.randn(4, 8, 12):
            accelerator.step((inputs, torch.arange(8) % 5), classify)
        return accelerator

    ours, eager = trained(compiled), trained(accelerate)
    assert state_of(ours).endswith("graphs compiled: 1")
    weights = [each.model[0].weight.detach().cpu() for each in (ours, eager)]
    assert_near(*weights, 1e-5 if dtype == "fp32" else 1e-2)


def test_bce_compiles_in_bf16():
    model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())
    accelerator = compiled(model, sgd(model), "default", dtype="bf16")
    accelerator.step(torch.rand(4, 8), lambda model, x: F.binary_cross_entropy(model(x), x[:, :1]))
    state_of(accelerator)
