#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

namespace stoker::memory {

/// While it lives, it is told of each op that this thread's program calls, but not of the ops that
/// those are made of.
class OpWatch {
 public:
  /// `flops` are those of a product, a convolution or attention, roughly, and else 0. An op that
  /// `writes` may change any of its inputs.
  using Begin = std::function<void(std::span<const at::Tensor> inputs, int64_t flops, bool writes)>;

  OpWatch(Begin begin, std::function<void()> end);
  ~OpWatch();
  OpWatch(const OpWatch&) = delete;
  OpWatch& operator=(const OpWatch&) = delete;

 private:
  Begin begin_;
  std::function<void()> end_;
  OpWatch* outer_;
  uint64_t callback_;
  int depth_ = 0;
};

}  // namespace stoker::memory
