#pragma once

// Mixed precision: dtype policies and loss scaling.

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "stoker/core/model.h"
#include "stoker/core/options.h"
#include "stoker/trees.h"

namespace stoker {

/// The type with a name such as "bf16" or "float16", in any letter case. Throws c10::ValueError,
/// with the nearest name, for an unknown one.
c10::ScalarType dtype_named(std::string_view name);

/// A type's short name: "fp32", "bf16", "f8_e4m3" and so on.
std::string dtype_name(c10::ScalarType type);

/// The types that weights are kept in, that arithmetic is done in, and that results are given in.
struct Policy {
  c10::ScalarType param_dtype = c10::kFloat;    ///< The type of the weights.
  c10::ScalarType compute_dtype = c10::kFloat;  ///< The type of the arithmetic.
  c10::ScalarType output_dtype = c10::kFloat;   ///< The type of the results.

  /// Reads "p=f32,c=bf16,o=f32", or one type for all three. The keys may be spelt out as params,
  /// compute and output. Params default to f32, compute to params, and output to compute.
  static Policy from_string(std::string_view text);

  /// What `from_string` reads.
  std::string text() const;

  /// The type of activations. FP8 exists only inside linear layers, with its scale.
  c10::ScalarType working_dtype() const;

  /// The type that a model's results are given in: for the same reason, never FP8.
  c10::ScalarType result_dtype() const;

  /// Whether all three types are the same.
  bool operator==(const Policy&) const = default;
};

/// Casts a model's floating-point parameters in place, so that optimizers stay valid. To a type
/// under 32 bits, norm layers and buffers are not cast: running statistics would stall, and tables
/// such as rotary frequencies would lose too much.
void cast_weights(const Model& model, at::ScalarType type);

/// How a DynamicLossScale starts and changes.
struct LossScaleConfig {
  double initial_scale = 1 << 15;  ///< The scale of the first update.
  int64_t growth_interval = 2000;  ///< Updates in a row without overflow before it grows.
  double scale_factor = 2;         ///< What it grows and shrinks by.
  double min_scale = 1;            ///< It never shrinks below this.

  /// @cond internal
  static const OptionTable<LossScaleConfig>& options();
  void check_together() const;
  /// @endcond
};

/// The factor that keeps small fp16 gradients from vanishing. It shrinks whenever they overflow,
/// and grows after `growth_interval` updates in a row without.
class DynamicLossScale {
 public:
  /// The largest scale. Gradients that are all zero would otherwise let it grow until the loss
  /// itself overflows.
  static constexpr double kMaxScale = 0x1p48;

  /// Starts at the config's `initial_scale`.
  explicit DynamicLossScale(const LossScaleConfig& config = {});

  /// Multiplies the floating-point leaves by the scale. 16-bit ones become fp32, which has room for
  /// the result.
  Tree scale(const Tree& losses) const;

  /// Divides the floating-point leaves by the scale. 16-bit ones become fp32.
  Tree unscale(const Tree& gradients) const;

  /// Shrinks or grows the scale. Call it once for each update, made or skipped.
  void adjust(bool gradients_are_finite);

  /// The present scale.
  double loss_scale() const { return state_.loss_scale; }

  /// Whether it can shrink no further.
  bool is_at_minimum() const { return state_.loss_scale <= config_.min_scale; }

  /// Its settings.
  const LossScaleConfig& config() const { return config_; }

  /// What a DynamicLossScale saves.
  struct StateDict {
    double loss_scale = 1;      ///< The present scale.
    int64_t clean_updates = 0;  ///< Updates without overflow since the scale last changed.
  };

  /// The scale, and its progress towards growing.
  const StateDict& state_dict() const { return state_; }

  /// Restores what `state_dict` returned.
  void load_state_dict(const StateDict& state);

 private:
  LossScaleConfig config_;
  StateDict state_;
};

/// Applies a Policy to a loop that has no Accelerator. The wrappers refer to the handler, which
/// must outlive them.
class PrecisionHandler {
 public:
  /// What the wrappers take: a forward pass.
  using Function = std::function<Tree(const Tree& inputs)>;

  /// The result of a training step.
  struct Step {
    at::Tensor loss;  ///< Detached, unscaled and at least fp32.
    /// Whether the gradients are finite. If not, no gradient was changed, and the optimizer should
    /// not step.
    bool finite;
  };

  /// Without `use_dynamic_scale`, the scale stays at the config's initial one, or at 1 with no
  /// config.
  explicit PrecisionHandler(const Policy& policy, bool use_dynamic_scale = true,
                            const std::optional<LossScaleConfig>& loss_scale_config = std::nullopt);

  /// Casts the floating-point leaves to the policy's type for weights.
  Tree cast_params(const Tree& tree) const { return tree::tree_cast(tree, policy_.param_dtype); }

  /// Casts the floating-point leaves to the compute type.
  Tree cast_for_compute(const Tree& tree) const {
    return tree::tree_cast(tree, policy_.compute_dtype);
  }

  /// Casts the floating-point leaves to the output type.
  Tree cast_for_output(const Tree& tree) const {
    return tree::tree_cast(tree, policy_.output_dtype);
  }

  /// Returns a function that runs `function` in the compute type with no gradients, and casts its
  /// result for output.
  Function inference_wrapper(Function function) const;

  /// Returns a function that runs `function`, which gives a loss, in the compute type. It then runs
  /// a scaled backward pass, adds the unscaled gradients to `grad` if all are finite, and adjusts
  /// the scale.
  std::function<Step(const Tree& inputs)> training_step_wrapper(Function function);

  /// The policy that it applies.
  const Policy& policy() const { return policy_; }

  /// The scale that training steps use.
  DynamicLossScale& loss_scale() { return loss_scale_; }

 private:
  Tree compute(const Function& function, const Tree& inputs) const;
  bool backward(const at::Tensor& loss);

  Policy policy_;
  bool is_dynamic_;
  DynamicLossScale loss_scale_;
};

/// What an Accelerator's `dtype` option comes to, for one model on one device.
struct Precision {
  std::optional<at::ScalarType> weights;   ///< What a policy casts the model to.
  std::optional<at::ScalarType> inputs;    ///< What a policy widens batches to.
  std::optional<at::ScalarType> output;    ///< What a policy casts `last_output` to.
  std::optional<at::ScalarType> autocast;  ///< The type of torch's autocast, if that is on.
  std::optional<at::ScalarType> fp8;       ///< The FP8 type of linear layers, if any.
  at::ScalarType coarsest = at::kFloat;    ///< The least precise type in the arithmetic.
  bool needs_loss_scale = false;           ///< Whether the types call for loss scaling.
  std::string description;                 ///< As the report shows it.
  /// What "auto" would take, if no `dtype` is given and that is faster.
  std::optional<at::ScalarType> faster;

  /// @cond internal
  /// A tensor of `last_output`. Scalars, such as the loss and its count, are left exact.
  at::Tensor cast_output(const at::Tensor& tensor) const;

  /// Notes that fp32 matmuls are rounded, if this device does that.
  void allow_tf32(at::Device device);

  /// Whether `dtype` asks for anything faster than fp32.
  static bool asks_for_speed(const OptionValue& dtype);

  /// Throws c10::ValueError unless `dtype` is None, "auto", a type's name, a policy or a list of
  /// those.
  static void check(const OptionValue& dtype);

  /// A name is the type to compute in, and leaves the weights as they are. Of a list, the first
  /// entry that the device has instructions for is taken, or else the first that can run at all.
  static Precision choose(const OptionValue& dtype, const Model& model, at::Device device);
  /// @endcond
};

}  // namespace stoker
