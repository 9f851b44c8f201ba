"""Train a small character GPT on a text file, and compare Stoker with plain PyTorch on it.

Stop it with Ctrl-C, and run it again: it goes on where it stopped.
"""

import argparse
import copy
import itertools
import json
import statistics
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import stoker

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 128, 4, 4, 16
Batch = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class Gpt(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(self.characters(ids) + self.positions[: ids.shape[1]]))
        return logits


def next_character_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def random_batch(ids: Tensor, rows: int = BATCH) -> Batch:
    windows = ids[torch.randint(len(ids) - CONTEXT, (rows, 1)) + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        print(f"{path} is not UTF-8; reading it as Windows-1252")
        text = data.decode("cp1252", errors="replace")
    if len(text) < 20 * CONTEXT:
        sys.exit(f"{path} has {len(text)} characters; give a text of {20 * CONTEXT} or more")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encode(text: str) -> tuple[Tensor, list[str]]:
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    return torch.tensor([numbers[character] for character in text]), alphabet


@torch.no_grad()
def generate(model: nn.Module, prompt: Tensor, length: int) -> list[int]:
    ids = prompt[None]
    for _ in range(length):
        odds = (model(ids[:, -CONTEXT:])[:, -1] / 0.7).softmax(-1)
        ids = torch.cat([ids, odds.multinomial(1)], dim=1)
    return ids[0].tolist()


def windows(ids: Tensor, stride: int) -> TensorDataset:
    """Views of the text, so that they take no memory."""
    rows = ids.unfold(0, CONTEXT + 1, stride)
    return TensorDataset(rows[:, :-1], rows[:, 1:])


def race(model: nn.Module, batches: list[Batch], device: torch.device, turns: int) -> str:
    """Time copies of the model under Stoker and in a tuned loop, which gets Stoker's pool too."""
    ours, plain = copy.deepcopy(model).train(), copy.deepcopy(model).train()
    quiet = stoker.AcceleratorConfig(verbose=False)
    accelerator = stoker.Accelerator(ours, torch.optim.AdamW(ours.parameters()), config=quiet)
    optimizer = torch.optim.AdamW(plain.parameters(), fused=True)

    def stoker_step(batch: Batch) -> None:
        accelerator.step(batch, next_character_loss)

    def tuned_step(batch: Batch) -> None:
        next_character_loss(plain, (batch[0].to(device), batch[1].to(device))).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def milliseconds(step: Callable[[Batch], None]) -> float:
        following = itertools.cycle(batches)
        return stoker.benchmark(lambda: step(next(following)), BATCH, len(batches), 1).median_ms

    # By turns, so that drift of the machine cancels.
    times = [(milliseconds(stoker_step), milliseconds(tuned_step)) for _ in range(turns)]
    stokers, tuned = map(statistics.median, zip(*times, strict=True))
    speedup = statistics.median(theirs / our for our, theirs in times)
    return (
        f"A step takes {stokers:.1f} ms with Stoker, and {tuned:.1f} ms in a tuned PyTorch loop "
        f"with fused AdamW: {speedup:.2f} times as fast."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--run-dir", type=Path, help="default: a folder in runs/")
    arguments = parser.parse_args()
    if arguments.updates < 1:
        parser.error(f"--updates must be 1 or more, but got {arguments.updates}")

    torch.manual_seed(0)
    text = read_text(arguments.text)
    ids, alphabet = encode(text)
    model = Gpt(len(alphabet))
    print(f"{len(text):,} characters, {sum(p.numel() for p in model.parameters()):,} parameters")

    split, updates = len(ids) * 9 // 10, arguments.updates
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    # Each text has a run of its own.
    run_dir = arguments.run_dir or Path("runs", f"gpt-{zlib.crc32(text.encode()):08x}")
    trainer = stoker.Trainer(
        model,
        optimizer,
        DataLoader(windows(ids[:split], stride=4), BATCH, shuffle=True),
        DataLoader(windows(ids[split:], stride=(len(ids) - split) // 128 + 1), 64),
        forward_fn=next_character_loss,
        scheduler=stoker.create_cosine_schedule(optimizer, updates // 20, updates),
        max_updates=updates,
        val_every=max(1, updates // 10),
        save_every=100,
        run_dir=run_dir,
    )
    try:
        trainer.fit()
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"Curves: {stoker.write_report(run_dir)}")

    with trainer.accelerator.scope():
        sample = generate(model, ids[:16].to(trainer.device), 400)
    print(
        "\nA sample of what it writes:\n\n" + "".join(alphabet[number] for number in sample) + "\n"
    )
    print(trainer.report(), end="\n\n")
    batches = [random_batch(ids) for _ in range(4)]
    result = stoker.verify(model, torch.optim.AdamW, batches, next_character_loss)
    print("\n" + race(model, batches, trainer.device, turns=min(updates // 100 + 1, 9)))
    sys.exit(0 if result.ok else 1)


if __name__ == "__main__":
    main()
