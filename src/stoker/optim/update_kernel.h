#pragma once

#include <optional>

#include "stoker/core/tensors.h"
#include "stoker/hardware/cpu.h"

namespace stoker::optim {

/// The build of the update's kernels, or nothing if none has passed its check.
std::optional<Isa> update_isa();

inline bool suits_kernel(const at::Tensor& tensor) {
  return is_plain_float_or_half(tensor) && tensor.is_non_overlapping_and_dense();
}

}  // namespace stoker::optim
