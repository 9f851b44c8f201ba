"""These tests need a GPU, or the stand-in for one, and fail without it."""

import gc

import pytest
import torch
from devices import IS_STAND_IN


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    gc.collect()
    yield
    assert not IS_STAND_IN or torch.ops.stand_in.take_races() == 0, (
        "two streams shared memory in no order"
    )
