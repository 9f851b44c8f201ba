#pragma once

#include <cstdint>

#include "stoker/kernels/format.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// The softmax of each contiguous row. With `gradient`, the input is a softmax's result and the
/// output is the gradient of that softmax's input. A row of 16 bits is no longer than a workspace.
struct Softmax {
  int64_t rows = 0;
  int64_t columns = 0;
  Array input;  ///< All three are f32, bf16 or f16 alike.
  Array gradient;
  MutableArray output;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
