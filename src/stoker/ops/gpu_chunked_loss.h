#pragma once

// A head's cross-entropy and its gradients on an NVIDIA GPU. Autograd sees nothing of it.

#include "stoker/ops/chunked_loss.h"

namespace stoker::ops {

/// What ChunkedLoss is for other devices, and under the same contract. Small tiles would leave a
/// GPU waiting for launches, so a chunk is many whole rows: one matmul makes their logits, one
/// kernel turns those into their gradient, and two matmuls pass that back.
class GpuChunkedLoss {
 public:
  /// Whether it serves logits of that type there.
  static bool runs_on(c10::Device device, at::ScalarType type);

  GpuChunkedLoss(Head head, at::Tensor rows, Labels labels, bool trains_weight);

  /// The most that up to so many of this head's rows take, beyond the gradients.
  int64_t max_bytes(int64_t rows) const;

  /// Returns each row's loss. `upstream` is one number, or one for each row. The gradients are
  /// fp32, and with none to make, it may be undefined.
  at::Tensor run(const at::Tensor& upstream, const HeadGradients& gradients) const;

 private:
  int64_t max_rows() const;
  int64_t padded_classes() const;
  bool is_ready(const at::Tensor& by_class) const;
  at::Tensor padded(const at::Tensor& by_class) const;

  Head head_;
  at::Tensor rows_;
  Labels labels_;
  bool trains_weight_;
};

}  // namespace stoker::ops
