#pragma once

#include <optional>

#include "stoker/kernels/rules/adam.h"
#include "stoker/optim/direction.h"

namespace stoker::rules {

struct Muon : options::Muon {
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"momentum_buffer"};

  /// The rule for a parameter that Muon does not take itself.
  std::optional<AdamW> delegate_for(const at::Tensor& weight) const;

  std::optional<Shape> state_shape(int state, at::IntArrayRef weight) const;
  Direction direction(const DirectionInput& input) const;
};

}  // namespace stoker::rules
