"""A padded language model with a wide, tied head, under each way to save memory or share work."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from jobs import WIDTH, Block, accelerate, data_ranks, on_ranks, sgd, size_of
from torch import nn

pytestmark = pytest.mark.slow

WORDS, ROWS, LENGTH = 5000, 8, 41


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks = nn.ModuleList(Block(dropout=0.0) for _ in range(2))
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.2)

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of(model, ids):
    labels = ids[:, 1:]
    loss = F.cross_entropy(model(ids)[:, :-1].transpose(1, 2), labels, ignore_index=0)
    return loss, labels.count_nonzero()


def batches():
    generator = torch.Generator().manual_seed(2)
    ids = torch.randint(1, WORDS, (4, ROWS, LENGTH), generator=generator)
    return ids * (
        torch.arange(LENGTH) < torch.randint(5, LENGTH, (4, ROWS, 1), generator=generator)
    )


def in_float64():
    model = Model().double()
    optimizer = sgd(model)
    for batch in batches():
        loss_of(model, batch)[0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(options, folder, rank=0):
    """The weights, which a run that is resumed midway must reach bit for bit."""

    def started():
        model = Model()
        return accelerate(model, sgd(model), **options)

    def go_on(accelerator, some):
        ranks = data_ranks(options.get("mesh"))
        for batch in some:
            accelerator.step(batch.chunk(ranks)[rank % ranks], loss_of)
        return accelerator.full_state_dict()

    first, resumed = started(), started()
    go_on(first, batches()[:2])
    first.save(folder)
    weights = go_on(first, batches()[2:])
    resumed.load(folder)
    torch.testing.assert_close(go_on(resumed, batches()[2:]), weights, rtol=0, atol=0)
    return weights


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_checkpointing": True},
        {"memory_budget": "9MiB"},
        {"mesh": "dp:2"},
        {"mesh": "fsdp:2"},
        {"mesh": "tp:2"},
    ],
    ids=str,
)
def test_it_trains_as_plain_pytorch_does_in_float64(options, tmp_path):
    work = partial(train, options, tmp_path / "saved")
    results = on_ranks(size_of(options["mesh"]), work) if "mesh" in options else [work()]
    expected = in_float64()
    for weights in results:
        torch.testing.assert_close(
            dict(weights), dict(expected), rtol=0, atol=1e-6, check_dtype=False
        )
