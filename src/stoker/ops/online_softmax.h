#pragma once

// Cross-entropy of logits that come one tile of classes at a time, on any device. In all of this, a
// row that is ignored has the target -1. Autograd sees nothing of it.

#include "stoker/ops/cross_entropy.h"

namespace stoker::ops {

/// Contiguous rows of the logits of the classes from `first` on.
struct LogitTile {
  at::Tensor values;
  int64_t first = 0;
};

/// Gathers what the loss needs of each row, as rows x 4 `totals` like `kernels::LogitTotals`.
class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(Labels labels) : labels_(std::move(labels)) {}

  void add(const LogitTile& tile);

  /// Of the logits so far.
  at::Tensor largest() const;
  at::Tensor totals() const;

 private:
  Labels labels_;
  at::Tensor segments_;  ///< The totals of each part of a row that a thread may take.
};

at::Tensor losses_from(const at::Tensor& totals, const Labels& labels, int64_t classes);

/// What each row's target weighs in a mean; zero if it is ignored.
at::Tensor target_weights(const Labels& labels, at::ScalarType type);

/// Rows x 4 like `kernels::RowSlope`. `upstream` is the gradient of each row's loss, or of all.
at::Tensor slopes_from(const at::Tensor& totals, const Labels& labels, int64_t classes,
                       const at::Tensor& upstream);

/// Overwrites the logits with their gradient.
void apply_slopes(const LogitTile& tile, const Labels& labels, const at::Tensor& slopes);

/// Whether a kernel takes logits of this type and device.
bool has_softmax_kernel(const at::Tensor& like);

}  // namespace stoker::ops
