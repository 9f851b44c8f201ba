"""A head whose logits are deferred, on two ranks."""

import pytest
import torch
import torch.nn.functional as F
from jobs import assert_within, on_ranks
from support import accelerate
from torch import nn

from stoker.distributed import ColumnWise

pytestmark = pytest.mark.slow

WORDS = 20_000


def build():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Embedding(WORDS, 16), nn.Linear(16, 16), nn.Linear(16, WORDS))
    model[2].weight = model[0].weight
    return model


def forward(model, batch):
    logits = model(batch[0])
    return {"loss": F.cross_entropy(logits.mT, batch[1]), "logits": logits}


@pytest.mark.parametrize("mesh", ["dp:2", "fsdp:2", "tp:2"])
def test_it_trains_as_one_process_does_and_its_logits_can_be_read_later(mesh):
    batch = torch.randint(WORDS, (2, 4, 32))
    batch[1, :, :9] = -100

    def own_rows(rank):
        return slice(None) if mesh == "tp:2" else slice(2 * rank, 2 * rank + 2)

    def train(rank):
        model = build()
        rules = {"partition_rules": [("^2", ColumnWise)]} if mesh == "tp:2" else {}
        accelerator = accelerate(model, mesh=mesh, **rules)
        accelerator.step(list(batch[:, own_rows(rank)]), forward)
        return accelerator.full_state_dict(), accelerator.last_output["logits"]

    plain = build()
    expected = forward(plain, batch)
    expected["loss"].backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    for rank, (weights, logits) in enumerate(on_ranks(2, train)):
        assert_within(weights, plain.state_dict())
        assert_within(logits, expected["logits"][own_rows(rank)].detach())
