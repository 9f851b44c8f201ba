"""Refuses a torch other than the build's, before the extension can fail on a missing symbol."""

import re

import torch

from stoker._build import TORCH_VERSION, VERSION

__version__ = VERSION

if re.findall(r"\d+", torch.__version__)[:3] != TORCH_VERSION.split("."):
    raise ImportError(
        f"Stoker was built for torch {TORCH_VERSION}, but torch {torch.__version__} is installed. "
        f"Install torch=={TORCH_VERSION}, or build Stoker again from its source with "
        "`pip install --force-reinstall --no-deps --no-cache-dir SOURCE`."
    )
