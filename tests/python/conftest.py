import signal

import pytest
import torch

import stoker

# A shell starts a background job with Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=stoker.cpu_variants())
def variant(request):
    """Runs a test on each build of the kernels that this CPU has."""
    stoker.pin_cpu_variant(request.param)
    yield request.param
    stoker.pin_cpu_variant(None)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
