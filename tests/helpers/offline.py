"""Imports packages that would otherwise reach for the network."""

import importlib
import sys


def import_offline(name):
    """bitsandbytes, which peft imports too, downloads a kernel if `kernels` is installed."""
    is_hidden = sys.modules.setdefault("kernels", None) is None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        if is_hidden:
            del sys.modules["kernels"]
    return importlib.import_module(name)
