"""What several modules take as arguments."""

import os
from collections.abc import Mapping
from typing import Any

import torch

Budget = int | float | str
Device = torch.device | str | int
StrPath = str | os.PathLike[str]


def check_state_of(owner: str, state: Mapping[str, Any], keys: set[str]) -> None:
    if missing := keys - state.keys():
        raise ValueError(f"the {owner}'s state lacks {sorted(missing)}; pass its state_dict()")
