#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

///     g += weight_decay w
///     v  = alpha v + (1 - alpha) g^2
///     b  = momentum b + g / (sqrt(v) + eps)
///     w -= lr b
///
/// If centered, the square of the same average of g is taken from v under the root.
struct RMSProp {
  static constexpr const char* kName = "rmsprop";
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"square_avg", "momentum_buffer", "grad_avg"};

  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;

  bool keeps(int state) const { return state == 0 || (state == 1 ? momentum > 0 : centered); }

  static const OptionTable<RMSProp>& options() {
    static const OptionTable<RMSProp> table{{"lr", &RMSProp::lr, at_least(0)},
                                            {"alpha", &RMSProp::alpha, below_one()},
                                            {"eps", &RMSProp::eps, at_least(0)},
                                            {"weight_decay", &RMSProp::weight_decay, at_least(0)},
                                            {"momentum", &RMSProp::momentum, at_least(0)},
                                            {"centered", &RMSProp::centered},
                                            {"maximize", &RMSProp::maximize}};
    return table;
  }

  template <class Math>
  auto step(Age /*age*/) const {
    using Real = typename Math::Real;
    using Value = typename Math::Value;
    const Real direction = maximize ? -1 : 1;
    const Real share = 1 - alpha;
    return [=, lr = Real(lr), alpha = Real(alpha), eps = Real(eps), decay = Real(weight_decay),
            momentum = Real(momentum), centered = centered](Value& w, Value g, auto& state) {
      auto& [v, b, mean] = state;
      g = direction * g;
      if (decay != 0) g = g + decay * w;
      v = alpha * v + share * g * g;
      if (centered) mean = mean + share * (g - mean);
      // Under a steady gradient, rounding can take the centred variance below zero.
      g = g / (Math::root(centered ? Math::max(Real(0) * v, v - mean * mean) : v) + eps);
      if (momentum > 0) g = b = momentum * b + g;
      w = w - lr * g;
    };
  }
};

}  // namespace stoker::rules
