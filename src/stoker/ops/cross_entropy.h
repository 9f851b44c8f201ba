#pragma once

// Cross-entropy on tensors, without autograd: what the routed op and the fused head share.

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/kernels/cross_entropy.h"

namespace stoker::ops {

/// The labels of a batch of rows. Both tensors are contiguous; the weights may be undefined.
struct Labels {
  at::Tensor targets;
  at::Tensor class_weights;
  int64_t ignore_index = -100;
  double smoothing = 0;

  /// What a mean loss is divided by: the total weight of the targets that count.
  /// Nothing if a target is out of range.
  std::optional<double> total_weight(int64_t classes) const;
};

/// Contiguous logits with their labels, as the kernels take them.
kernels::LogitRows logit_rows(const at::Tensor& logits, const Labels& labels);

inline bool is_valid_smoothing(double smoothing) { return smoothing >= 0 && smoothing <= 1; }

/// The gradient of the logits, from torch's differentiable ops.
at::Tensor logit_gradients_by_torch(const at::Tensor& logits, const Labels& labels,
                                    const at::Tensor& loss_gradients);

}  // namespace stoker::ops
