"""Fine-tune timm's ResNet-18 on scikit-learn's digits, with an EMA, SWA and early stopping.

The same script runs on several processes:  torchrun --nproc-per-node 2 digits.py
"""

import argparse

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

import stoker


def digits() -> list[Subset[tuple[Tensor, ...]]]:
    """To train, to validate and to test on."""
    images, labels = load_digits(return_X_y=True)
    small = torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    large = F.interpolate(small, size=48, mode="bilinear").expand(-1, 3, -1, -1)
    return random_split(TensorDataset(large, torch.tensor(labels)), [0.7, 0.15, 0.15])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="one of timm's")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--run-dir", default="runs/digits")
    run = parser.parse_args()

    torch.manual_seed(0)
    train, validation, test = digits()
    model = timm.create_model(run.model, pretrained=run.pretrained, num_classes=10)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    trainer = stoker.Trainer(
        model,
        optimizer,
        DataLoader(train, 32, shuffle=True),
        DataLoader(validation, 128),
        loss_fn=lambda logits, batch: F.cross_entropy(logits, batch[1]),
        metric_fn=lambda logits, batch: {"accuracy": (logits.argmax(1) == batch[1]).float().mean()},
        ema=stoker.EMA(model, decay=0.9),
        swa=stoker.SWA(model, swa_start_epoch=2, swa_lr=3e-4),
        epochs=run.epochs,
        early_stopping_patience=2,
        min_delta=0.002,
        run_dir=run.run_dir,
    )
    trainer.fit()

    def accuracy() -> float:
        """Of the weights that the model holds. `validate` would take the EMA's."""
        logits = torch.cat(trainer.inference(DataLoader(test, 128)))
        labels = torch.cat([batch[1] for batch in DataLoader(test, 128)])
        return (logits.argmax(1) == labels).float().mean().item()

    of_swa = accuracy()
    trainer.load_best()
    of_ema = accuracy()
    if trainer.accelerator.is_main_process:
        print(f"test accuracy: {of_swa:.3f} for SWA's mean, {of_ema:.3f} for the best EMA")


if __name__ == "__main__":
    main()
