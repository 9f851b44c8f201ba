#pragma once

#include <optional>
#include <string>

#include "stoker/core/model.h"
#include "stoker/core/options.h"

namespace stoker {

/// What an Accelerator's `dtype` option comes to, for one model on one device.
struct Precision {
  std::optional<at::ScalarType> weights;  ///< What a policy casts the model to.
  std::optional<at::ScalarType> inputs;   ///< What a policy widens batches to.
  std::optional<at::ScalarType> output;   ///< What a policy casts `last_output` to.
  std::optional<at::ScalarType> autocast;
  std::optional<at::ScalarType> fp8;
  at::ScalarType coarsest = at::kFloat;  ///< Of the types that the arithmetic passes through.
  bool needs_loss_scale = false;
  std::string description;
  /// What "auto" would take, if no `dtype` is given and that is faster.
  std::optional<at::ScalarType> faster;

  /// A tensor of `last_output`. Scalars, such as the loss and its count, are left exact.
  at::Tensor cast_output(const at::Tensor& tensor) const;

  /// Notes that fp32 products are rounded, if this device does that.
  void allow_tf32(at::Device device);

  /// Whether `dtype` asks for anything faster than fp32.
  static bool asks_for_speed(const OptionValue& dtype);

  /// Throws c10::ValueError unless `dtype` is None, "auto", a type's name, a policy or a list of
  /// those.
  static void check(const OptionValue& dtype);

  /// A name is the type to compute in, and leaves the weights as they are. Of a list, the first
  /// entry that the device has instructions for is taken, or else the first that can run at all.
  static Precision choose(const OptionValue& dtype, const Model& model, at::Device device);
};

}  // namespace stoker
