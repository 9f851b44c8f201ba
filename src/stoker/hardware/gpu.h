#pragma once

// NVIDIA's GPUs, as their driver describes them. Its libraries are loaded when first asked for, and
// no context is started.

#include "stoker/hardware.h"

namespace stoker {

/// 0 without a driver.
int gpu_count();

/// As 80 for Ampere. Nothing if the driver does not know the GPU.
std::optional<int> compute_capability(int device_num);

}  // namespace stoker
