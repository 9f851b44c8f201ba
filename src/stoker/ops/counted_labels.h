#pragma once

// The one time in a step that the host waits for a GPU: to learn how many labels count.

#include <atomic>
#include <memory>

#include "stoker/ops/cross_entropy.h"

namespace stoker::ops {

/// The right of one loss to wait. No other loss of the thread gets it until that one's backward
/// pass has run or its graph is gone.
class WaitPermit {
 public:
  static WaitPermit try_to_take();

  explicit operator bool() const { return is_held_ != nullptr; }

  /// Any thread may call this.
  void release() const;

 private:
  std::shared_ptr<std::atomic<bool>> is_held_;
};

/// Waits, and returns how many of the labels count. They have -1 for those that do not, and were
/// made from the caller's `targets`.
int64_t count_on_host(const Labels& labels, const at::Tensor& targets);

/// What the mean over those `targets` is divided by, if they are the last that this thread has
/// counted since it called `forget_counted_labels`. That spares the step a second wait.
std::optional<double> counted_weight_of(const at::Tensor& targets);
void forget_counted_labels();

}  // namespace stoker::ops
