"""Refuses a torch of another series, before the extension can fail on a missing symbol."""

import torch

from stoker._build import TORCH_VERSION, VERSION

__version__ = VERSION
TORCH_SERIES = TORCH_VERSION.rpartition(".")[0]

if not torch.__version__.startswith(f"{TORCH_SERIES}."):
    raise ImportError(
        f"Stoker was built for torch {TORCH_SERIES}.*, but torch {torch.__version__} is installed. "
        f"Install 'torch=={TORCH_SERIES}.*', or build Stoker again from its source with "
        "`pip install -v --force-reinstall --no-deps --no-cache-dir SOURCE`."
    )
