"""Fine-tune timm's ResNet-18 with Lightning, on scikit-learn's digits."""

import argparse
import time

import lightning
import timm
import torch
import torch.nn.functional as F
from digits import digits
from torch import Tensor, nn
from torch.utils.data import DataLoader

import stoker


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor]) -> None:
        logits = self.network(batch[0])
        self.log("loss", F.cross_entropy(logits, batch[1]))
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> tuple[list[object], list[object]]:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="one of timm's")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--output", default="runs/classify-images")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--plain", action="store_true", help="train without Stoker")
    run = parser.parse_args()

    lightning.seed_everything(0)
    train, validation, test = digits()
    model = Classifier(timm.create_model(run.model, pretrained=run.pretrained, num_classes=10))
    trainer = lightning.Trainer(max_epochs=run.epochs, default_root_dir=run.output)
    if not run.plain:
        stoker.attach(trainer)

    start = time.perf_counter()
    trainer.fit(model, DataLoader(train, 32, shuffle=True))
    (metrics,) = trainer.test(model, DataLoader(validation + test, 128), verbose=False)
    print(
        f"accuracy {metrics['accuracy']:.4f} and loss {metrics['loss']:.4f} "
        f"after {time.perf_counter() - start:.1f} s"
    )


if __name__ == "__main__":
    main()
