"""A small language model with a wide head, and padded batches for it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 4099


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.body = nn.Embedding(CLASSES, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, CLASSES, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.3)

    def logits(self, ids):
        return self.head(self.body(self.words(ids)).tanh())

    def forward(self, ids, labels):
        logits = self.logits(ids)[:, :-1].float()
        return F.cross_entropy(logits.reshape(-1, CLASSES), labels[:, 1:].reshape(-1))


def own_loss(model, batch):
    return model(**batch)


def padded(lengths, words=CLASSES):
    """A batch of four rows for each length."""
    generator, batches = torch.Generator().manual_seed(2), []
    for length in lengths:
        ids = torch.randint(words, (4, length), generator=generator)
        ends = torch.randint(length // 3, length, (4, 1), generator=generator)
        batches.append({"ids": ids, "labels": ids.masked_fill(torch.arange(length) > ends, -100)})
    return batches


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def in_float64(model, batches, window=1):
    """The weights after plain training on the CPU, with each label weighing the same."""
    model = copy.deepcopy(model).double()
    optimizer = sgd(model)
    for first in range(0, len(batches), window):
        part = batches[first : first + window]
        logits = torch.cat([model.logits(each["ids"])[:, :-1].flatten(0, 1) for each in part])
        F.cross_entropy(
            logits, torch.cat([each["labels"][:, 1:].flatten() for each in part])
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.float().state_dict()
