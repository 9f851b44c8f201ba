"""Training jobs that are assembled at random from a seed. Nothing here knows of Stoker."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

CLASSES, WIDTH, LENGTH, EPOCHS = 7, 16, 6, 3
Batch = list[Tensor] | dict[str, Tensor]

# Each with the norm that it is clipped at by default. A large epsilon keeps a gradient that is
# only rounding, as a bias's is ahead of a norm, from becoming a whole step.
OPTIMIZERS: dict[str, tuple[Callable[[Any], Optimizer], float | None]] = {
    "sgd": (lambda each: torch.optim.SGD(each, 0.03), None),
    "nesterov": (lambda each: torch.optim.SGD(each, 0.01, momentum=0.9, nesterov=True), None),
    "adagrad": (lambda each: torch.optim.Adagrad(each, 0.02, eps=1e-2), None),
    "adamw": (lambda each: torch.optim.AdamW(each, 3e-3, eps=1e-3), 1.0),
    "amsgrad": (lambda each: torch.optim.Adam(each, 3e-3, eps=1e-3, amsgrad=True), 1.0),
    "adamax": (lambda each: torch.optim.Adamax(each, 3e-3, eps=1e-3), 1.0),
    "rmsprop": (lambda each: torch.optim.RMSprop(each, 1e-3, eps=1e-3, momentum=0.5), 1.0),
}
SCHEDULERS: dict[str, Callable[[Optimizer], Any]] = {
    "none": lambda _: None,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=4),
    "epochs": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=0, threshold=0.9
    ),
}
HOOKS = ["thaw", "add group", "fix norms", "halve rate", "shrink weights", "bad batch"]


class Decoder(nn.Module):
    """Computes its own loss, from padded labels that it shifts."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.embed, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), activation, nn.Linear(WIDTH, CLASSES))

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.embed(ids)
        query, key, value = self.mix(x)[:, None].chunk(3, -1)
        drop = 0.1 if self.training else 0.0
        x = x + F.scaled_dot_product_attention(query, key, value, None, drop, is_causal=True)[:, 0]
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Augmented(Dataset[Any]):
    def __init__(self, samples: TensorDataset) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y = self.samples[index]
        if not x.is_floating_point():
            return (x + random.randrange(2)) % CLASSES, y
        return x + 0.1 * (torch.randn(x.shape) + random.random() + np.random.rand()), y


class Stream(IterableDataset[Any]):
    def __init__(self, samples: TensorDataset) -> None:
        self.samples = samples

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return (self.samples[index] for index in torch.randperm(len(self.samples)).tolist())


@dataclass(frozen=True)
class Recipe:
    seed: int
    model: str
    norm: str
    activation: str
    optimizer: str
    scheduler: str
    loader: str
    samples: int
    batch_size: int
    grad_accum_steps: int
    ema: bool
    hooks: tuple[str, ...]
    save_every: int | None
    threads: int

    @classmethod
    def draw(cls, seed: int) -> "Recipe":
        choose = (generator := random.Random(seed)).choice
        hooks = tuple(generator.sample(HOOKS, choose([0, 1, 2, 3])))
        batch_size = choose([6, 8, 11])
        recipe = cls(
            seed,
            model=choose(["dense", "convolution", "decoder"]),
            norm=choose(["none", "batch", "batch", "group"]),
            activation=choose(["Tanh", "GELU", "SiLU", "Softplus"]),
            optimizer=choose(list(OPTIMIZERS)),
            # torch's schedulers know nothing of a group that is added later.
            scheduler="none" if "add group" in hooks else choose(list(SCHEDULERS)),
            loader=choose(["list", "tensors", "own generator", "augmented", "workers", "stream"]),
            samples=batch_size * choose([3, 4, 5]) + choose([0, 4, 5]),
            batch_size=batch_size,
            grad_accum_steps=choose([1, 1, 2, 3]),
            ema=choose([False, True]),
            hooks=hooks,
            save_every=choose([None, 1, 2]),
            threads=choose([1, 2]),
        )
        if recipe.samples > recipe.batch_size * recipe.grad_accum_steps:
            return recipe
        # An epoch whose only window is skipped would have no loss to compare.
        return replace(recipe, hooks=tuple(hook for hook in hooks if hook != "bad batch"))


class Job:
    """What a script would build from the recipe, anew in each process."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        torch.set_num_threads(recipe.threads)
        torch.manual_seed(recipe.seed)
        random.seed(recipe.seed)
        np.random.seed(recipe.seed)
        self.model = self._model()
        self.first = next(self.model.children())
        if {"thaw", "add group"} & set(recipe.hooks):
            self.first.requires_grad_(False)
        make_optimizer, self.max_norm = OPTIMIZERS[recipe.optimizer]
        self.optimizer = make_optimizer(
            [
                p
                for p in self.model.parameters()
                if p.requires_grad or "add group" not in recipe.hooks
            ]
        )
        self.scheduler = SCHEDULERS[recipe.scheduler](self.optimizer)
        self.train_loader = self._loader(self._samples(recipe.samples))
        held_out = self._samples(13)
        self.val_loader = [self._named(list(held_out[at : at + 8])) for at in (0, 8)]

    def loss(self, batch: Batch, updates_tried: int | None = None) -> Tensor:
        """With the hook, the third window's inputs are NaN, or else its loss is."""
        spoil = torch.nan if updates_tried == 2 and "bad batch" in self.recipe.hooks else 1.0
        if isinstance(batch, dict):
            loss: Tensor = self.model(**batch)
            return loss * spoil
        return F.cross_entropy(self.model(batch[0] * spoil), batch[1])

    def count(self, batch: Batch) -> int:
        if isinstance(batch, dict):
            return int((batch["labels"][:, 1:] != -100).sum())
        return len(batch[1])

    def end_epoch(self, epochs_done: int) -> None:
        hooks = self.recipe.hooks
        if epochs_done == 1:
            self.first.requires_grad_(True)
            if "add group" in hooks:
                self.optimizer.add_param_group({"params": [*self.first.parameters()], "lr": 1e-3})
                # On torch 2.11, only Adagrad's constructor makes its state.
                make_optimizer, _ = OPTIMIZERS[self.recipe.optimizer]
                self.optimizer.state.update(make_optimizer(self.first.parameters()).state)
            for module in self.model.modules() if "fix norms" in hooks else ():
                if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.Dropout)):
                    module.eval()
        if "halve rate" in hooks:
            self.optimizer.param_groups[0]["lr"] /= 2
        if "shrink weights" in hooks:
            with torch.no_grad():
                next(self.model.parameters()).mul_(0.9)

    def _model(self) -> nn.Module:
        recipe = self.recipe
        activation = getattr(nn, recipe.activation)
        if recipe.model == "decoder":
            return Decoder(activation())
        is_dense = recipe.model == "dense"

        def block(inputs: int) -> list[nn.Module]:
            layer = nn.Linear(inputs, WIDTH) if is_dense else nn.Conv2d(inputs, WIDTH, 3, padding=1)
            norms: dict[str, nn.Module] = {
                "none": nn.Identity(),
                "batch": nn.BatchNorm1d(WIDTH) if is_dense else nn.BatchNorm2d(WIDTH),
                "group": nn.GroupNorm(2, WIDTH),
            }
            return [layer, norms[recipe.norm], activation(), nn.Dropout(0.1)]

        features = WIDTH if is_dense else WIDTH * LENGTH**2
        return nn.Sequential(*block(3), *block(WIDTH), nn.Flatten(), nn.Linear(features, CLASSES))

    def _samples(self, count: int) -> TensorDataset:
        if self.recipe.model == "decoder":
            ids = torch.randint(CLASSES, (count, LENGTH))
            is_padding = torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (count, 1))
            return TensorDataset(ids, ids.masked_fill(is_padding, -100))
        shape = (3,) if self.recipe.model == "dense" else (3, LENGTH, LENGTH)
        return TensorDataset(torch.randn(count, *shape), torch.randint(CLASSES, (count,)))

    def _named(self, batch: list[Tensor]) -> Batch:
        return {"ids": batch[0], "labels": batch[1]} if self.recipe.model == "decoder" else batch

    def _loader(self, samples: TensorDataset) -> Iterable[Batch]:
        kind, size = self.recipe.loader, self.recipe.batch_size
        options: dict[str, Any] = {"batch_size": size}
        if self.recipe.model == "decoder":
            options["collate_fn"] = lambda rows: self._named(torch.utils.data.default_collate(rows))
        if kind == "list":
            return list(DataLoader(samples, **options))
        if kind == "stream":
            return DataLoader(Stream(samples), **options)
        if kind == "own generator":
            options["generator"] = torch.Generator().manual_seed(1)
        if kind == "workers":
            options["num_workers"] = 2
        data = Augmented(samples) if kind in ("augmented", "workers") else samples
        return DataLoader(data, shuffle=True, **options)
