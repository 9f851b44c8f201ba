#pragma once

#include <optional>

#include "stoker/optim/direction.h"

namespace stoker::rules {

/// torch's Adafactor. With t the step, b = 1 - t^beta2_decay, and r and c the b-averages of the row
/// and column means of g^2 over the last two dimensions:
///
///     u = g / sqrt(max(r c / mean(r), eps1^2))
///     w = (1 - lr weight_decay) w - max(eps2, rms(w)) min(lr, 1 / sqrt(t)) u / max(1, rms(u) / d)
///
/// A vector averages g^2 itself.
struct Adafactor {
  static constexpr const char* kName = "adafactor";
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"row_var", "col_var", "variance"};

  double lr = 1e-2;
  double beta2_decay = -0.8;
  /// By default, eps1 is the epsilon of fp32, or of the weights if they are wider.
  std::array<std::optional<double>, 2> eps{std::nullopt, 1e-3};
  double d = 1;
  double weight_decay = 0;
  bool maximize = false;

  static const OptionTable<Adafactor>& options();
  void check_together() const;

  std::optional<Shape> state_shape(int state, at::IntArrayRef weight) const;
  Direction direction(const DirectionInput& input) const;
};

}  // namespace stoker::rules
