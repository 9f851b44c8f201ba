#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// Transposes each of a batch of contiguous matrices.
struct Transpose {
  int64_t batch = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const float* input = nullptr;
  float* output = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
