#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

struct RMSProp : options::RMSProp {
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"square_avg", "momentum_buffer", "grad_avg"};

  bool keeps(int state) const { return state == 0 || (state == 1 ? momentum > 0 : centered); }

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
