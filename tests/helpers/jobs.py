"""Starts real ranks, and has the model that most tests of them train."""

import multiprocessing
import os
import socket
import sys
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoker
from stoker.distributed import ColumnWise, MixtureOfExperts, RowWise, shard_sequence

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
}
WORDS, WIDTH, LENGTH = 48, 40, 12
RULES = [(r"\.(q|k|v|up)\.|^words", ColumnWise), (r"\.(out|down)\.", RowWise)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def variables(rank, size, port):
    launch = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return ENVIRONMENT | {name: str(value) for name, value in launch.items()}


def _be_rank(pipe, work, environment):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # For loaders, as under torchrun.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("error", UserWarning)
    try:
        result = cloudpickle.loads(work)(int(environment["RANK"]))
    except BaseException as error:
        result = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
    pipe.send_bytes(cloudpickle.dumps(result))


class Failure:
    def __init__(self, message, trace=""):
        self.message, self.trace = message, trace


def start_ranks(size, work):
    """Forked from a server that has imported torch, since that takes longer than a test."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["stoker", "torch._dynamo"])
    port, started = free_port(), []
    for rank in range(size):
        ours, theirs = context.Pipe()
        arguments = (theirs, cloudpickle.dumps(work), variables(rank, size, port))
        started.append((context.Process(target=_be_rank, args=arguments), ours))
        started[-1][0].start()
        theirs.close()
    return started


def outcomes(size, work, awaited=None):
    """What `work(rank)` gives on each rank, or its Failure."""
    started, results = start_ranks(size, work), []
    try:
        for _, pipe in started if awaited is None else [started[rank] for rank in awaited]:
            assert pipe.poll(300), "a rank hangs"  # Ranks that compile from cold take over 90 s.
            try:
                results.append(cloudpickle.loads(pipe.recv_bytes()))
            except EOFError:
                results.append(Failure("died"))
    finally:
        for process, _ in started:
            process.kill()
            process.join()
    return results


def on_ranks(size, work):
    results = outcomes(size, work)
    failures = [each.trace or each.message for each in results if isinstance(each, Failure)]
    assert not failures, "\n".join(failures)
    return results


def errors_of(size, work, awaited=None):
    return [getattr(each, "message", "no error") for each in outcomes(size, work, awaited)]


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 100), nn.Linear(100, WIDTH)

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (f(y).unflatten(-1, (-1, 10)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.drop(self.down(F.gelu(self.up(x))))


class PlainExperts(MixtureOfExperts):
    """The same layer, by every expert on every token."""

    def forward(self, x):
        best, chosen = F.linear(x, self.router).softmax(-1).topk(self.top_k)
        shares = x.new_zeros(*x.shape[:-1], len(self.router))
        shares = shares.scatter(-1, chosen, best / best.sum(-1, keepdim=True))
        hidden = F.gelu(torch.einsum("...d,ehd->...eh", x, self.experts_up))
        return torch.einsum("...e,...eh,edh->...d", shares, hidden, self.experts_down)


class Model(nn.Module):
    """Tied ends, a block that is used twice, frozen and unused weights, and an idle expert."""

    def __init__(self, dropout=0.0, experts=MixtureOfExperts):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(32, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.experts, self.unused = experts(WIDTH, 28, 4), nn.Linear(WIDTH, 50)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.places.requires_grad_(False)
        nn.init.normal_(self.words.weight, std=0.2)
        nn.init.constant_(self.experts.router[3], -1)

    def forward(self, ids, places):
        x = self.words(ids) + self.places(places)
        for block in [*self.blocks, self.blocks[0]]:
            x = block(x)
        return self.head(x + self.experts(x.abs()))


def loss_of(model, batch):
    ids, labels, places = shard_sequence(batch)
    loss = F.cross_entropy(model(ids, places).flatten(0, 1), labels.flatten())
    return loss, (labels >= 0).sum()


def loader(samples, batch_size, shuffle=True):
    ids = torch.randint(WORDS, (2, samples, LENGTH), generator=torch.Generator().manual_seed(2))
    labels = ids[1].masked_fill(ids[0] < 12, -100)
    data = TensorDataset(ids[0], labels, torch.arange(LENGTH).expand(samples, -1))
    return DataLoader(data, batch_size, shuffle)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)


def data_ranks(mesh):
    sizes = dict(entry.split(":") for entry in (mesh or "dp:1").split(","))
    return int(sizes.get("dp", 1)) * int(sizes.get("fsdp", 1)) * int(sizes.get("ep", 1))


def size_of(mesh):
    return torch.tensor([int(entry.split(":")[1]) for entry in mesh.split(",")]).prod().item()


def config(mesh=None, **options):
    rules = RULES if "tp" in (mesh or "") else None
    usual = {"dtype": "fp32", "verbose": False, "distributed_timeout": 60, "partition_rules": rules}
    return stoker.AcceleratorConfig(mesh=mesh, **(usual | {"max_grad_norm": 1} | options))


def accelerate(model, optimizer, batches=None, mesh=None, ema=None, **options):
    return stoker.Accelerator(
        model, optimizer, batches, config(mesh, **options), ema=ema, device="cpu"
    )


def plain_training(batches, make_optimizer, epochs=2, model=None, forward=loss_of):
    """By PyTorch alone: the weights, and each update's loss and norm."""
    model = model or Model(experts=PlainExperts)
    optimizer, losses, norms = make_optimizer(model), [], []
    torch.manual_seed(3)
    for batch in (batch for _ in range(epochs) for batch in batches):
        loss = forward(model, batch)[0]
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses, norms


def assert_within(ours, expected, tolerance=1e-5):
    torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance)


def make_trainer(
    run_dir=None, mesh=None, samples=22, dropout=0.1, trainer=stoker.Trainer, **options
):
    """Twelve samples an update on any mesh, unless `options` say otherwise."""
    model = Model(dropout)
    optimizer = adamw(model)
    made = trainer(
        model,
        optimizer,
        loader(samples, 6 // data_ranks(mesh)),
        loader(10, 3),
        forward_fn=loss_of,
        scheduler=stoker.create_cosine_schedule(optimizer, 2, 40),
        ema=stoker.EMA(model, 0.8),
        run_dir=run_dir,
        config=config(mesh, grad_accum_steps=2, **options.pop("config", {})),
        **({"device": "cpu", "epochs": 3, "log_every": 1} | options),
    )
    torch.manual_seed(3)
    return made
