"""The oracle: a job's training, written out in plain PyTorch."""

import copy
import math
from typing import Any

import torch
from recipes import EPOCHS, Batch, Job
from torch import Tensor, nn


class PlainRun:
    def __init__(self, job: Job) -> None:
        self.job, self.model = job, job.model
        self.averages = copy.deepcopy(self.model.state_dict())
        self.updates = self.tried = 0
        self.losses: list[tuple[float, int]] = []

    def train(self) -> dict[str, Any]:
        job = self.job
        history: dict[str, list[float]] = {"train_loss": [], "val_loss": []}
        best: dict[str, Tensor] = {}
        for epoch in range(EPOCHS):
            self.train_epoch()
            scored = copy.deepcopy(self.averages if job.recipe.ema else self.model.state_dict())
            val_loss = self.validate(scored)
            if val_loss < min(history["val_loss"], default=math.inf):
                best = scored
            history["train_loss"].append(mean(self.losses))
            history["val_loss"].append(val_loss)
            if job.recipe.scheduler == "plateau":
                job.scheduler.step(val_loss)
            elif job.recipe.scheduler == "epochs":
                job.scheduler.step()
            job.end_epoch(epoch + 1)
        return {"last": self.model.state_dict(), "best": best, "history": history}

    def train_epoch(self) -> None:
        self.losses = []
        window: list[tuple[Tensor, int]] = []
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        for batch in self.job.train_loader:
            window.append((self.job.loss(batch, self.tried), self.job.count(batch)))
            if len(window) == self.job.recipe.grad_accum_steps:
                self.update(window, buffers)
                window, buffers = [], [buffer.clone() for buffer in self.model.buffers()]
        if window:
            self.update(window, buffers)

    def update(self, window: list[tuple[Tensor, int]], buffers_before: list[Tensor]) -> None:
        job, total = self.job, sum(count for _, count in window)
        self.model.zero_grad()
        torch.autograd.backward([loss * count / total for loss, count in window])
        self.tried += 1
        if not nn.utils.clip_grad_norm_(
            self.model.parameters(), job.max_norm or math.inf
        ).isfinite():
            for buffer, before in zip(self.model.buffers(), buffers_before, strict=True):
                buffer.copy_(before)
            return
        job.optimizer.step()
        if job.recipe.scheduler in ("cosine", "warm-up"):
            job.scheduler.step()
        self.losses += [(loss.item(), count) for loss, count in window]
        self.updates += 1
        rate = 1 - (1 + self.updates) / (10 + self.updates)
        for name, value in self.model.state_dict().items():
            average = self.averages[name]
            average.copy_(average.lerp(value, rate) if value.is_floating_point() else value)

    def validate(self, weights: dict[str, Tensor]) -> float:
        judged = copy.copy(self.job)
        judged.model = copy.deepcopy(self.model).eval()
        judged.model.load_state_dict(weights)
        batches: list[Batch] = judged.val_loader
        return mean([(judged.loss(batch).item(), judged.count(batch)) for batch in batches])


def mean(losses: list[tuple[float, int]]) -> float:
    return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
