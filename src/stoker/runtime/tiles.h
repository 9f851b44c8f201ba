#pragma once

#include "stoker/hardware/cpu.h"

namespace stoker::kernels {
struct Gemm;
}  // namespace stoker::kernels

namespace stoker::runtime {

/// The features that matmuls and attention multiply with: the fastest whose tiles pass their check.
Isa tile_isa();

/// Those of them that this matmul may use.
Isa tile_isa_for(const kernels::Gemm& job);

}  // namespace stoker::runtime
