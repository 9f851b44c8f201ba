"""What the examples that fine-tune a Hugging Face language model share."""

import sys
from pathlib import Path
from typing import Any

import torch
from gpt import read_text
from torch import Tensor
from transformers import AutoTokenizer

HELD_OUT_ROWS = 32


def token_rows(model: str, path: str | None, context: int) -> tuple[Any, Any]:
    """Rows to train on, and the text's last ones to validate on."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = read_text(Path(path) if path else None)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * context:
        sys.exit(f"the text has {len(tokens)} tokens; give one of {2 * context} or more")
    rows = tokens.unfold(0, context, context)
    held_out = min(HELD_OUT_ROWS, len(rows) // 2)
    return rows[:-held_out], rows[-held_out:]


def language_loss(model: Any, ids: Tensor) -> Any:
    return model(input_ids=ids, labels=ids, use_cache=False).loss
