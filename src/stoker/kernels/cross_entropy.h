#pragma once

#include <cstdint>

#include "stoker/kernels/format.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// Contiguous rows of logits, each with a target class that is in range or is `ignore_index`.
/// With p = softmax(row), class weights w and smoothing s, a row's loss is
///
///     -(1 - s) w[target] log p[target] - s / classes * sum over c of w[c] log p[c]
struct LogitRows {
  int64_t rows = 0;
  int64_t classes = 0;
  Array logits;  ///< f32, bf16 or f16, as their gradients are.
  const int64_t* targets = nullptr;
  const float* class_weights = nullptr;  ///< Null for all ones.
  int64_t ignore_index = -100;
  float smoothing = 0;
};

/// log p = (logit - largest) - log_sum. The two stay apart, as their sum would round badly.
struct RowNormaliser {
  float largest;
  float log_sum;
};

struct CrossEntropy {
  LogitRows input;
  float* losses = nullptr;
  RowNormaliser* normalisers = nullptr;

  template <Isa>
  void run() const;
};

struct CrossEntropyBackward {
  LogitRows input;
  const RowNormaliser* normalisers = nullptr;
  const float* loss_gradients = nullptr;  ///< One per row.
  MutableArray logit_gradients;           ///< May be the logits themselves.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
