#pragma once

#include "stoker/engine/window.h"
#include "stoker/memory/tensor_metadata.h"

namespace stoker::engine {

/// Follows the calls of a user's own loop. One that is written as for plain PyTorch or Accelerate
/// would train nothing, or wrongly, and is refused with the remedy.
class LoopChecker {
 public:
  LoopChecker();

  [[noreturn]] static void refuse_step_by_hand();

  /// Throws if the loop has stepped the optimizer in place of calling `update`.
  void before_backward(const Window& window, int64_t grad_accum_steps) const;

  /// `weight` is that of the micro-batch in the gradients.
  void after_backward(const Window& window, double weight);

  /// For each call of `update`. If another Accelerator's backward pass has given the optimizer
  /// gradients in place of this one's, returns their weight. Throws if a plain one has, or if this
  /// Accelerator has passes of its own as well, as a GAN's discriminator does.
  std::optional<double> before_update(const Optimizer& optimizer, const Window& window);

  /// For a backward pass that no call of `update` is to follow: one in `step`.
  void after_step(double weight);

  void close_window() { versions_.clear(); }

 private:
  bool has_backward_ = false;              ///< Since the last call of `update`.
  std::vector<memory::Version> versions_;  ///< Of the parameters that it gave a gradient.
  bool has_own_passes_ = false;
  int64_t passes_seen_;
};

}  // namespace stoker::engine
