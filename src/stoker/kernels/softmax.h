#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// The softmax of each contiguous row. With `gradient`, the input is a softmax's result and the
/// output is the gradient of that softmax's input.
struct Softmax {
  int64_t rows = 0;
  int64_t columns = 0;
  const float* input = nullptr;
  const float* gradient = nullptr;
  float* output = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
