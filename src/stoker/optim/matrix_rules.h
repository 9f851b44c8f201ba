#pragma once

// An optimizer that looks at whole matrices is a struct like those of kernels/rules.h, with
// two other members in place of `keeps` and `step`:
//
//   state_shape(i, weight's shape)   the shape of a state, or nothing if it is not kept
//   direction(input)                 moves the state, and says how the weight is to change
//
// The fused update then makes that change, with its rounding and averaging.

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/kernels/rules.h"

namespace stoker::rules {

using Shape = std::vector<int64_t>;

/// The gradient and the state are at least as wide as fp32.
struct DirectionInput {
  at::Tensor weight;
  at::Tensor gradient;        ///< Must be left as it is.
  double gradient_scale = 1;  ///< Unscales and clips. Any power of the gradient must come after it.
  std::array<at::Tensor, kMaxStates> state;
  int64_t steps = 0;
};

struct Direction {
  at::Tensor values;
  Descent descent;
};

struct Adafactor : options::Adafactor {
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"row_var", "col_var", "variance"};

  std::optional<Shape> state_shape(int state, at::IntArrayRef weight) const;
  Direction direction(const DirectionInput& input) const;
};

struct Muon : options::Muon {
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"momentum_buffer"};

  /// The rule for a parameter that Muon does not take itself.
  std::optional<AdamW> delegate_for(const at::Tensor& weight) const;

  std::optional<Shape> state_shape(int state, at::IntArrayRef weight) const;
  Direction direction(const DirectionInput& input) const;
};

}  // namespace stoker::rules
