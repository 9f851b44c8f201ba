"""Train the demo's model in each precision, and compare its held-out loss with that of fp32."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import stoker

sys.path.append(str(Path(__file__).parents[1] / "examples" / "python"))
demo: Any = importlib.import_module("gpt")

# The dtype, and the bits of AdamW's state.
CASES = {
    "fp32": ("fp32", 32),
    "bf16": ("bf16", 32),
    "fp16": ("fp16", 32),
    "8-bit-state": ("fp32", 8),
    "bf16-weights": ("p=bf16", 32),
    "fp8": ("f8_e4m3", 32),
}


def train(ids: Tensor, dtype: str, state_bits: int, updates: int) -> tuple[float, int]:
    """The held-out loss, and the bytes of the optimizer's state. All runs see the same batches."""
    torch.manual_seed(0)
    split = len(ids) * 9 // 10
    held_out = [demo.random_batch(ids[split:]) for _ in range(50)]
    model = demo.Gpt(int(ids.max()) + 1)
    optimizer = stoker.FusedAdamW(model.parameters(), 3e-3, state_bits=state_bits)
    accelerator = stoker.Accelerator(
        model,
        optimizer,
        config=stoker.AcceleratorConfig(dtype=dtype, verbose=False),
        scheduler=stoker.create_cosine_schedule(optimizer, updates // 20, updates),
        device="cpu",
    )
    for _ in range(updates):
        accelerator.step(demo.random_batch(ids[:split]), demo.next_character_loss)
    with torch.no_grad(), accelerator.scope():
        losses = torch.stack([demo.next_character_loss(model, batch) for batch in held_out])
    held = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    return losses.mean().item(), held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()

    ids, _ = demo.encode(demo.read_text(arguments.text))
    results: dict[str, tuple[float, int]] = {}
    print(f"{'':14}{'held-out loss':>14}{'against fp32':>14}{'state bytes':>13}")
    for name in dict.fromkeys(["fp32", *arguments.cases]):
        loss, held = results[name] = train(ids, *CASES[name], arguments.updates)
        full_loss, full_held = results["fp32"]
        print(
            f"{name:14}{loss:14.4f}{loss / full_loss - 1:+14.2%}{held / full_held:13.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
