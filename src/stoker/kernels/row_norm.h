#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// LayerNorm over contiguous rows: y = (x - mean) inverse_deviation weight + bias.
/// With no `means`, the mean is taken as zero, which is RMSNorm.
struct RowNorm {
  int64_t rows = 0;
  int64_t columns = 0;
  const float* input = nullptr;
  const float* weight = nullptr;  ///< Null for ones.
  const float* bias = nullptr;    ///< Null for zeros.
  float eps = 0;
  float* output = nullptr;
  float* means = nullptr;
  float* inverse_deviations = nullptr;

  template <Isa>
  void run() const;
};

/// Any of the three results may be null.
struct RowNormBackward {
  int64_t rows = 0;
  int64_t columns = 0;
  const float* gradient = nullptr;
  const float* input = nullptr;
  const float* weight = nullptr;
  const float* means = nullptr;
  const float* inverse_deviations = nullptr;
  float* input_gradient = nullptr;
  float* weight_gradient = nullptr;
  float* bias_gradient = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
