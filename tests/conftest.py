import signal

import pytest
import torch

import stoker

# A shell starts a background job with Ctrl-C ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


MATRIX_UNITS = [name for name in stoker.cpu_variants() if name in ("amx", "avx512_bf16")]
VECTORS = [name for name in stoker.cpu_variants() if name not in MATRIX_UNITS]
TILES = [*MATRIX_UNITS, f"{VECTORS[0]}+software_amx", f"{VECTORS[0]}+software_bf16"]


def pinned_to_each(names):
    @pytest.fixture(params=names)
    def fixture(request):
        stoker.pin_cpu_variant(request.param)
        yield request.param
        stoker.pin_cpu_variant(None)

    return fixture


# Each build of the kernels that this CPU has.
variant = pinned_to_each(VECTORS)
# Each tile that multiplies bf16: in software on any CPU, and in hardware where there is some.
tile = pinned_to_each(TILES)
amx = pinned_to_each([name for name in TILES if name.endswith("amx")])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
