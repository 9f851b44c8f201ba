#pragma once

#include "stoker/hardware/cpu.h"

namespace stoker::runtime {

/// The features that matmuls and attention multiply with: the fastest whose tiles pass their check.
Isa tile_isa();

}  // namespace stoker::runtime
