"""An image classifier, as Lightning's guide has it. It knows nothing of Stoker."""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Dropout(0.1)),
            *(nn.Conv2d(16, 16, 3), nn.GELU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 5)),
        )

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


L.seed_everything(0, workers=True)
model = Classifier()
before = {name: weight.clone() for name, weight in model.state_dict().items()}
data = TensorDataset(torch.randn(48, 3, 12, 12), torch.randint(5, (48,)))
trainer = L.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=0.5)
trainer.fit(model, DataLoader(data, 8, shuffle=True, num_workers=1), DataLoader(data, 16))
torch.save((before, model.state_dict()), sys.argv[1])
