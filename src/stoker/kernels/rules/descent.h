#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

/// w = weight_factor w - rate g. The last pass of an optimizer that works out its direction from
/// whole matrices, and hands that in as the gradient.
struct Descent {
  double weight_factor = 1;
  double rate = 0;

  bool operator==(const Descent&) const = default;

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, const Value& g, Value* /*state*/) const {
      w = weight_factor * w - rate * g;
    }

    Real weight_factor, rate;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(Age /*age*/) const {
    return {Real(weight_factor), Real(rate)};
  }
};

}  // namespace stoker::rules
