#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// LayerNorm over contiguous rows: y = (x - mean) inverse_deviation weight + bias.
/// With no `means`, the mean is taken as zero, which is RMSNorm.
struct RowNorm {
  int64_t rows = 0;
  int64_t columns = 0;
  Array input;                    ///< f32, bf16 or f16, as the output is.
  const float* weight = nullptr;  ///< Null for ones.
  const float* bias = nullptr;    ///< Null for zeros.
  float eps = 0;
  MutableArray output;
  float* means = nullptr;
  float* inverse_deviations = nullptr;

  template <Isa>
  void run() const;
};

/// Any of the three results may be null.
struct RowNormBackward {
  int64_t rows = 0;
  int64_t columns = 0;
  Array gradient;  ///< f32, bf16 or f16, as the input and its gradient are.
  Array input;
  const float* weight = nullptr;
  const float* means = nullptr;
  const float* inverse_deviations = nullptr;
  MutableArray input_gradient;
  float* weight_gradient = nullptr;
  float* bias_gradient = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
