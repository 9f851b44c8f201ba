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

  bool operator==(const RMSProp&) const = default;

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, Value g, Value* state) const {
      Value& v = state[0];
      Value& b = state[1];
      Value& mean = state[2];
      g = direction * g;
      if (decay != 0) g = g + decay * w;
      v = alpha * v + one_minus_alpha * g * g;
      if (centered) mean = mean + one_minus_alpha * (g - mean);
      // Under a steady gradient, rounding can take the centred variance below zero.
      g = g / (Math::root(centered ? Math::max(Real(0) * v, v - mean * mean) : v) + eps);
      if (momentum > 0) g = b = momentum * b + g;
      w = w - lr * g;
    }

    Real direction, decay, alpha, one_minus_alpha, eps, momentum, lr;
    bool centered;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount /*step_count*/) const {
    return {.direction = Real(maximize ? -1 : 1),
            .decay = Real(weight_decay),
            .alpha = Real(alpha),
            .one_minus_alpha = Real(1 - alpha),
            .eps = Real(eps),
            .momentum = Real(momentum),
            .lr = Real(lr),
            .centered = centered};
  }
};

}  // namespace stoker::rules
