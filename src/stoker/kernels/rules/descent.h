#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

/// w = weight_factor w - learning_rate g. The last kernel of an optimizer that computes its
/// direction from whole matrices, and hands that in as the gradient.
struct Descent {
  double weight_factor = 1;
  double learning_rate = 0;

  bool operator==(const Descent&) const = default;

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, const Value& g, Value* /*state*/) const {
      w = weight_factor * w - learning_rate * g;
    }

    Real weight_factor, learning_rate;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount /*step_count*/) const {
    return {Real(weight_factor), Real(learning_rate)};
  }
};

}  // namespace stoker::rules
