#pragma once

#include "stoker/ops/cross_entropy.h"
#include "stoker/ops/head.h"

namespace stoker::ops {

struct HeadLossOptions {
  int64_t reduction;
  /// The loss is nll_loss, and what stands for the logits stands for their log_softmax.
  bool is_of_log_softmax = false;
};

/// The cross-entropy of distinct `rows` of a head's logits, in fp32 or wider. The rows' numbers are
/// on the head's device. The targets may have any shape and strides, and on the CPU must be
/// known to be in range.
///
/// `logits` is rows x classes, and only its history is used; see head.h. Gradients go straight to
/// the head's operands, and by way of that history only if something there looks at them.
at::Tensor head_loss(const at::Tensor& logits, const Head& head, const at::Tensor& rows,
                     const Labels& labels, const HeadLossOptions& options);

/// What such a loss takes depends on how many rows count. While this lives, those that the thread
/// makes briefly take the most that their shape could, so that a measurement holds for any batch.
class WorstCaseHeadLossGuard {
 public:
  WorstCaseHeadLossGuard();
  ~WorstCaseHeadLossGuard();
  WorstCaseHeadLossGuard(const WorstCaseHeadLossGuard&) = delete;
  WorstCaseHeadLossGuard& operator=(const WorstCaseHeadLossGuard&) = delete;

 private:
  bool outer_;
};

}  // namespace stoker::ops
