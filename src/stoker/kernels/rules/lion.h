#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

struct Lion : options::Lion {
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"exp_avg"};

  bool keeps(int /*state*/) const { return true; }

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, const Value& g, Value* state) const {
      Value& m = state[0];
      const Value change = direction * g - m;
      w = weight_factor * w - lr * Math::sign(m + one_minus_beta1 * change);
      m = m + one_minus_beta2 * change;
    }

    Real direction, weight_factor, one_minus_beta1, one_minus_beta2, lr;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount /*step_count*/) const {
    return {.direction = Real(maximize ? -1 : 1),
            .weight_factor = Real(1 - lr * weight_decay),
            .one_minus_beta1 = Real(1 - betas[0]),
            .one_minus_beta2 = Real(1 - betas[1]),
            .lr = Real(lr)};
  }
};

}  // namespace stoker::rules
