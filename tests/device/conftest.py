"""These tests need a GPU, or the stand-in for one, and fail without it."""

import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    gc.collect()
