#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

#include "stoker/dispatch/op_observer.h"

namespace stoker::memory {

/// While it lives, it is told of each op that this thread's program calls, but not of the ops that
/// those are made of.
class OpWatch {
 public:
  struct Op {
    std::span<const at::Tensor> inputs;
    int64_t flops;       ///< Those of a matmul, a convolution or attention, roughly, and else 0.
    bool is_batch_norm;  ///< By the batch's own statistics.
  };
  using Begin = std::function<void(const Op& op)>;

  OpWatch(Begin begin, std::function<void()> end);

 private:
  int depth_ = 0;
  dispatch::OpObserver observer_;
};

}  // namespace stoker::memory
