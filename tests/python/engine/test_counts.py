"""How micro-batches are weighted when the forward function gives no count."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import Weights, accelerate, assert_near
from torch import nn
from torch.nn.utils import parameters_to_vector

import stoker


class Tagger(nn.Module):
    """Has ways of its own with labels."""

    def __init__(self, way):
        super().__init__()
        self.table, self.way = nn.Embedding(20, 20), way

    def forward(self, input_ids, labels):
        logits = self.table(input_ids).transpose(1, 2)
        if self.way == "skips two":
            loss = F.cross_entropy(logits[..., 2:], labels[:, 2:])
        elif self.way == "ignores 0":
            loss = F.nll_loss(logits.log_softmax(1), labels.clamp(min=0), ignore_index=0)
        elif self.way == "weighs classes":
            loss = F.cross_entropy(logits, labels, weight=torch.linspace(1, 9, 20))
        else:
            loss = F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum()
        return types.SimpleNamespace(loss=loss)


def language_model(kind):
    small = {"vocab_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    if kind == "decoder":
        config = transformers.LlamaConfig(intermediate_size=8, **small)
        return transformers.LlamaForCausalLM(config)
    if kind == "encoder":
        return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=8, **small))
    return Tagger(kind)


def padded():
    ids = torch.randint(1, 20, (5, 12))
    is_padding = torch.arange(12) >= torch.tensor([[3], [4], [12], [11], [9]])
    return {"input_ids": ids, "labels": ids.masked_fill(is_padding, -100)}


@pytest.mark.parametrize("options", [{}, {"kernels": False}, {"memory_budget": "1GiB"}], ids=str)
@pytest.mark.parametrize(
    "kind", ["decoder", "encoder", "skips two", "ignores 0", "weighs classes", "divides"]
)
def test_a_models_own_loss_is_weighted_by_the_labels_that_count(kind, options):
    model, whole = language_model(kind).eval(), padded()
    plain = copy.deepcopy(model)
    (loss := plain(**whole).loss).backward()
    halves = [{name: value[rows] for name, value in whole.items()} for rows in ([0, 1], [2, 3, 4])]

    trainer = stoker.Trainer(model, torch.optim.SGD(model.parameters()), device="cpu")
    assert trainer.validate(halves)["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    accelerator = accelerate(model, grad_accum_steps=2, **options)
    for half in halves:
        accelerator.step(half, lambda model, batch: model(**batch).loss)
    moved = parameters_to_vector(plain.parameters()) - parameters_to_vector(model.parameters())
    assert_near(moved, parameters_to_vector([each.grad for each in plain.parameters()]), 1e-4)


def test_labels_that_are_all_ignored_add_nothing():
    accelerator = accelerate(Tagger("ignores 0"))
    batch = {"input_ids": torch.ones(2, 3).long(), "labels": torch.zeros(2, 3).long()}
    accelerator.step(batch, lambda model, batch: model(**batch).loss)
    assert (accelerator.updates, accelerator.skipped) == (0, 0)


def weight_of_first(make_batch):
    """Of a batch of three samples, beside one of two."""
    model = Weights(0.0)
    accelerator = accelerate(model, grad_accum_steps=2)
    accelerator.step(make_batch(3), lambda model, _: -model.values[0])
    accelerator.step(make_batch(2), lambda model, _: 0 * model.values[0])
    return model.values[0].item()


def images(count):
    return [torch.zeros(4, 5 + index, 5) for index in range(count)]


@pytest.mark.parametrize(
    "make_batch",
    [
        lambda n: (images(n), torch.zeros(n)),
        lambda n: (images(n), [{"boxes": torch.zeros(4, 4)} for _ in range(n)]),
        lambda n: ([torch.zeros(n, 9)] * 5, torch.zeros(n)),
        lambda n: {
            "step": torch.tensor(7),
            "text": ["word"] * n,
            "labels": torch.ones(n, 9).long(),
        },
        lambda n: types.SimpleNamespace(name="batch", inputs=torch.zeros(n, 9)),
    ],
    ids=["images", "detection", "views", "labels that the model does not take", "object"],
)
def test_samples_are_counted_however_they_are_held(make_batch):
    assert weight_of_first(make_batch) == pytest.approx(3 / 5)


@pytest.mark.parametrize(
    "make_batch",
    [lambda n: (torch.zeros(9, n), torch.zeros(n)), lambda n: {"images": images(n)}],
    ids=["time first", "images alone"],
)
def test_a_guess_that_matters_asks_for_a_count(make_batch):
    with pytest.warns(UserWarning, match=r"cannot tell whether a batch has \d samples.*count"):
        weight_of_first(make_batch)
    assert weight_of_first(lambda _: make_batch(3)) == 0.5
    alone = accelerate(Weights(0.0))
    for samples in (3, 2):
        alone.step(make_batch(samples), lambda model, _: model.values[0])
