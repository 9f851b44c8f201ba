#pragma once

#include <cstdint>

#include "stoker/kernels/format.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// Transposes each of a batch of contiguous matrices of f32, bf16 or f16, bit for bit.
struct Transpose {
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  Array input;
  MutableArray output;  ///< In the same format.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
