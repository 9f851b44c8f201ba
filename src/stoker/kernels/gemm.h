#pragma once

#include "stoker/kernels/job.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels {

/// For each matrix of a batch: c = alpha a b + bias, or with `accumulate`, c += alpha a b.
///
/// `a` and `b` each have a stride of 1 in one direction; `c` is contiguous. No size is zero.
struct Gemm {
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;
  Matrix b;
  int64_t a_batch_stride = 0;
  int64_t b_batch_stride = 0;
  float* c = nullptr;
  float alpha = 1;
  const float* bias = nullptr;  ///< One value per column, or null.
  bool accumulate = false;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
