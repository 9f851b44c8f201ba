"""Transformers' and Lightning's Trainers on the GPU, over ready batches. Each saves every step."""

import os
from unittest import mock

import lightning
import torch
import torch.nn.functional as F
import transformers
from devices import DEVICE, IS_STAND_IN
from torch.utils.data import DataLoader


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def classify(model, batch):
    """torch has no deterministic mean of a loss in more than two dimensions."""
    return F.cross_entropy(model(batch[0]).mT.flatten(0, 1), batch[1].flatten())


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return classify(model, (inputs["ids"], inputs["targets"]))


def only_batch(batches):
    return dict(zip(("ids", "targets"), batches[0], strict=True))


class InTransformers:
    def __init__(self, model, batches, folder):
        self.model, self.folder = model.to(DEVICE), folder
        with mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(DEVICE)):
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=1,
                num_train_epochs=1,
                save_steps=1,
                remove_unused_columns=False,
                disable_tqdm=True,
            )
            # It knows no such device, and would take every real one.
            vars(arguments).update(_setup_devices=DEVICE, _n_gpu=1)
            vars(arguments)["__cached__setup_devices"] = DEVICE
            self.own = OwnLoss(model, arguments, only_batch, batches, optimizers=(sgd(model), None))
        self.own._save = lambda folder, **_: torch.save(
            model.state_dict(), f"{folder}/pytorch_model.bin"
        )

    def train(self, checkpoint=None):
        self.own.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return classify(self.model, batch)

    def configure_optimizers(self):
        return sgd(self.model)


class StandIn(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


class InLightning:
    def __init__(self, model, batches, folder):
        self.model, self.folder, self.loader = (
            model,
            folder,
            DataLoader(batches, None, shuffle=True),
        )
        saver = lightning.pytorch.callbacks.ModelCheckpoint
        torch.manual_seed(3)
        self.own = lightning.Trainer(
            strategy=lightning.pytorch.strategies.SingleDeviceStrategy(
                DEVICE, StandIn() if IS_STAND_IN else None
            ),
            devices=1,
            max_epochs=1,
            callbacks=[saver(folder, "{step}", every_n_train_steps=1, save_top_k=-1)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def train(self, checkpoint=None):
        self.own.fit(Module(self.model), self.loader, ckpt_path=checkpoint)

    def checkpoint(self, step):
        return self.folder / f"step={step}.ckpt"


HOSTS = {"transformers": InTransformers, "lightning": InLightning}
