#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "stoker/precision/casts.h"
#include "stoker/precision/loss_scale.h"
#include "stoker/precision/policy.h"

namespace stoker {

/// Applies a Policy to a loop that has no Accelerator. The wrappers refer to the handler, which
/// must outlive them.
class PrecisionHandler {
 public:
  using Function = std::function<Tree(const Tree& inputs)>;

  struct Step {
    at::Tensor loss;  ///< Detached, unscaled and at least fp32.
    bool finite;      ///< If not, no gradient was changed, and the optimizer should not step.
  };

  /// Without `use_dynamic_scale`, the scale stays at the config's initial one, or at 1 with no
  /// config.
  explicit PrecisionHandler(const Policy& policy, bool use_dynamic_scale = true,
                            const std::optional<LossScaleConfig>& loss_scale_config = std::nullopt);

  Tree cast_params(const Tree& tree) const { return cast_floats(tree, policy_.param_dtype); }
  Tree cast_for_compute(const Tree& tree) const { return cast_floats(tree, policy_.compute_dtype); }
  Tree cast_for_output(const Tree& tree) const { return cast_floats(tree, policy_.output_dtype); }

  /// Runs `function` in the compute type with no gradients, and casts its result for output.
  Function inference_wrapper(Function function) const;

  /// Runs `function`, which returns a loss, in the compute type. Then runs a scaled backward pass,
  /// adds the true gradients to `grad` if all are finite, and adjusts the scale.
  std::function<Step(const Tree& inputs)> training_step_wrapper(Function function);

  const Policy& policy() const { return policy_; }
  DynamicLossScale& loss_scale() { return loss_scale_; }

 private:
  Tree compute(const Function& function, const Tree& inputs) const;
  bool backward(const at::Tensor& loss);

  Policy policy_;
  bool is_dynamic_;
  DynamicLossScale loss_scale_;
};

}  // namespace stoker
