#pragma once

#include <optional>

#include "stoker/optim/direction.h"

namespace stoker::rules {

struct Adafactor : options::Adafactor {
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"row_var", "col_var", "variance"};

  std::optional<Shape> state_shape(int state, at::IntArrayRef weight) const;
  Direction direction(const DirectionInput& input) const;
};

}  // namespace stoker::rules
