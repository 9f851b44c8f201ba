#pragma once

// Softmax and its gradient: of whole rows, or of logits that come one block of classes at a time.

#include <cstdint>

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

/// Contiguous rows of the logits of `width` classes, from class `first` on. A task is one of the
/// `segments` of a row, so that a few rows still occupy many threads.
struct LogitBlock {
  int64_t rows = 0;
  int64_t first = 0;
  int64_t width = 0;
  int64_t segments = 1;
  MutableArray logits;                   ///< f32, bf16 or f16.
  const int64_t* targets = nullptr;      ///< Negative for a row that has none.
  const float* class_weights = nullptr;  ///< Of all classes. Null for all ones.
};

/// What is known of some of a row's logits.
struct LogitTotals {
  float largest;   ///< Never below the lowest finite number.
  float exp_sum;   ///< Of logit - largest.
  float target;    ///< Zero until the target's class has come.
  float weighted;  ///< The sum of the logits by class weight, if that is wanted.
};

struct FoldLogits {
  LogitBlock block;
  bool weighs = false;
  LogitTotals* totals = nullptr;  ///< For each segment of each row. Updated.

  template <Isa>
  void run() const;
};

/// A row's gradient is `scale exp(logit - largest) - on_each class_weight`, but for its target's.
struct RowSlope {
  float largest;
  float scale;
  float on_each;
  float of_target;
};

/// Overwrites the logits with their gradient.
struct LogitSlopes {
  LogitBlock block;
  const RowSlope* slopes = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
