#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

/// w = weight_factor w - rate g. The last pass of an optimizer that works out its direction from
/// whole matrices, and hands that in as the gradient.
struct Descent {
  double weight_factor = 1;
  double rate = 0;

  template <class Math>
  auto step(Age /*age*/) const {
    using Real = typename Math::Real;
    using Value = typename Math::Value;
    return [factor = Real(weight_factor), rate = Real(rate)](
               Value& w, const Value& g, auto& /*state*/) { w = factor * w - rate * g; };
  }
};

}  // namespace stoker::rules
