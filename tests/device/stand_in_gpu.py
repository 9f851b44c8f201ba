"""A pytest plug-in that makes the stand-in GPU the process's accelerator."""

import os
import types

import torch

import stoker  # noqa: F401 (the stand-in must link to this very libstoker)

torch.ops.load_library(os.environ["STOKER_STAND_IN"])
torch.utils.rename_privateuse1_backend("standin")
torch.ops.stand_in.set_driver(90, "right")
torch.ops.stand_in.use_nccl()

backend = types.ModuleType("standin")
vars(backend).update(
    # As with CUDA, Python learns that it is in use only when Python itself uses it.
    _initialized=False,
    _lazy_init=lambda: setattr(backend, "_initialized", True),
    is_initialized=lambda: backend._initialized,
    is_available=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    device=torch.accelerator.device_index,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    # Its ops draw from the CPU's generator.
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda _seed: None,
    get_rng_state=lambda _device=None: torch.get_rng_state(),
    set_rng_state=lambda state, _device=None: torch.set_rng_state(state),
)
torch._register_device_module("standin", backend)
