#pragma once

#include "stoker/kernels/job.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels {

/// Finds the rows that add nothing to a matmul. Alone, those of `first` that are all zero. With a
/// `second`, those that are zero in one matrix and finite in the other, since 0 x infinity is NaN.
struct FindZeroRows {
  struct Rows {
    Array values;  ///< Each row is contiguous.
    int64_t stride = 0;
    int64_t columns = 0;
  };

  int64_t rows = 0;
  Rows first, second;
  bool needs_first_zero = false;  ///< Whether zeros in `second` alone do not count.
  uint8_t* is_zero = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
