"""Whole models, beside plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import accelerate, assert_identical, assert_near, classify, labelled, small_mlp
from torch import nn

import stoker


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.second, self.head = nn.Conv2d(16, 24, 3, padding=1), nn.Linear(24 * 36, 5)

    def forward(self, x):
        x = F.avg_pool2d(F.gelu(self.second(F.silu(self.norm(self.first(x))))), 2)
        return self.head(x.view(len(x), -1))


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(12, 20, 2, batch_first=True), nn.Linear(20, 5)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        layer = nn.TransformerEncoderLayer(24, 3, 50, dropout, "gelu", batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(24, 5)

    def forward(self, x):
        return self.head(self.body(x).mean(1))


class Awkward(nn.Module):
    """Has tied, frozen, unused and empty parameters."""

    def __init__(self, sparse=False):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 16, sparse=sparse), nn.Linear(16, 5)
        if not sparse:
            self.head.weight = self.table.weight
        self.frozen, self.unused = nn.Linear(16, 16).requires_grad_(False), nn.Linear(3, 3)
        self.empty = nn.Parameter(torch.zeros(0, 4))

    def forward(self, x):
        ids = (x.abs() * 3).long().clamp(max=4)
        return self.head(self.frozen(self.table(ids).mean(1))) + self.empty.sum()


MODELS = {
    "mlp": (small_mlp, (8, 12)),
    "convolutional": (ConvNet, (6, 3, 12, 12)),
    "lstm": (lambda: Recurrent(nn.LSTM), (4, 7, 12)),
    "gru": (lambda: Recurrent(nn.GRU), (4, 7, 12)),
    "transformer": (Transformer, (4, 19, 24)),
    "awkward": (Awkward, (8, 6)),
    "sparse": (lambda: Awkward(sparse=True), (8, 6)),
}


def two_groups(model):
    parameters = list(model.parameters())
    return [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.02}]


@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_and_weights_match_plain_pytorch(name, variant):
    make_model, shape = MODELS[name]
    model = make_model()
    plain = copy.deepcopy(model)
    accelerator = accelerate(model, torch.optim.SGD(two_groups(model), 0.05, momentum=0.9))
    optimizer = torch.optim.SGD(two_groups(plain), 0.05, momentum=0.9)

    for batch in labelled(4, shape):
        with accelerator.scope():
            loss = classify(model, batch)
        accelerator.backward(loss)
        expected = classify(plain, batch)
        expected.backward()
        assert_near(loss, expected, 1e-6)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if theirs.grad is not None:
                assert_near(ours.grad.to_dense(), theirs.grad.to_dense(), 1e-5, floor=0.01)
        accelerator.update()
        optimizer.step()
        optimizer.zero_grad()

    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-6)
    expected_path = "a gradient is sparse" if name == "sparse" else "SGD, fused"
    assert expected_path in accelerator.report().features["optimizer"]


def test_a_seed_repeats_a_run_with_dropout_bit_for_bit(set_threads):
    def run(seed):
        torch.manual_seed(0)
        model, batches = Transformer(dropout=0.2), labelled(3, (16, 70, 24))
        accelerator = accelerate(model, torch.optim.AdamW(model.parameters()), max_grad_norm=1)
        torch.manual_seed(seed)
        for batch in batches:
            accelerator.step(batch, classify)
        return model.state_dict()

    assert_identical(run(1), run(1))
    assert not torch.equal(run(1)["head.weight"], run(2)["head.weight"])


@pytest.mark.parametrize("window", [1, 3])
def test_two_accelerators_train_a_gan_as_plain_pytorch_does(window):
    """The generator's backward passes reach the critic, and fall within the critic's windows."""
    nets = [nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, n)) for n in (4, 1)]
    generator, critic = nets
    plain = copy.deepcopy(nets)
    ours = [
        accelerate(n, torch.optim.SGD(n.parameters(), 0.1, 0.5), grad_accum_steps=window)
        for n in nets
    ]
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, 0.5) for net in plain]

    def generator_loss(generator, critic, noise):
        return F.softplus(-critic(generator(noise))).mean()

    def critic_loss(generator, critic, noise):
        fake = generator(noise).detach()
        return (F.softplus(critic(fake)) + F.softplus(-critic(noise * 0.5 + 2))).mean()

    for step in range(1, 4 * window + 1):
        noise = torch.randn(32, 4)
        ours[1].step(noise, lambda _, noise: critic_loss(generator, critic, noise))
        ours[0].step(noise, lambda _, noise: generator_loss(generator, critic, noise))
        for side, loss in ((1, critic_loss), (0, generator_loss)):
            (loss(*plain, noise) / window).backward(inputs=list(plain[side].parameters()))
            if step % window == 0:
                optimizers[side].step()
                optimizers[side].zero_grad()

    for net, expected in zip(nets, plain, strict=True):
        torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


def test_a_gan_learns_the_mean_of_its_data():
    generator = nn.Linear(4, 2)
    critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    forger, judge = (
        accelerate(net, torch.optim.Adam(net.parameters(), 5e-3, (0.5, 0.999)))
        for net in (generator, critic)
    )
    mean = torch.tensor([2.0, -1.0])
    for _ in range(1500):
        real, fake = mean + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 4))
        judge.step(
            (real, fake.detach()), lambda m, b: (F.softplus(-m(b[0])) + F.softplus(m(b[1]))).mean()
        )
        forger.step(fake, lambda _, fake: F.softplus(-critic(fake)).mean())
    assert (generator(torch.randn(4096, 4)).mean(0) - mean).abs().max() < 0.3


def test_a_hugging_face_model_agrees():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=99,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=70,
    )
    mask = (torch.arange(21) < torch.tensor([[21], [9], [15]])).long()
    batch = {
        "input_ids": torch.randint(99, (3, 21)),
        "attention_mask": mask,
        "labels": torch.tensor([0, 1, 1]),
    }
    result = stoker.verify(
        BertForSequenceClassification(config), torch.optim.AdamW, [batch] * 2, lambda m, b: m(**b)
    )
    assert result.max_error < 1e-5
