#pragma once

#include <cmath>

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

struct AdamW : options::AdamW {
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};

  bool keeps(int state) const { return state < 2 || amsgrad; }

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, Value g, Value* state) const {
      Value& m = state[0];
      Value& v = state[1];
      Value& largest_v = state[2];
      g = direction * g;
      if (coupled_decay != 0) g = g + coupled_decay * w;
      m = m + one_minus_beta1 * (g - m);
      v = beta2 * v + one_minus_beta2 * g * g;
      if (amsgrad) largest_v = Math::max(largest_v, v);
      w = weight_factor * w -
          step_size * m / (Math::root(amsgrad ? largest_v : v) * root_correction + eps);
    }

    Real direction, coupled_decay, weight_factor, one_minus_beta1, one_minus_beta2, beta2,
        step_size, root_correction, eps;
    bool amsgrad;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount step_count) const {
    const auto count = static_cast<double>(step_count.steps + 1);
    return {.direction = Real(maximize ? -1 : 1),
            .coupled_decay = Real(decoupled_weight_decay ? 0 : weight_decay),
            .weight_factor = Real(decoupled_weight_decay ? 1 - lr * weight_decay : 1),
            .one_minus_beta1 = Real(1 - betas[0]),
            .one_minus_beta2 = Real(1 - betas[1]),
            .beta2 = Real(betas[1]),
            .step_size = Real(lr / (1 - std::pow(betas[0], count))),
            .root_correction = Real(1 / std::sqrt(1 - std::pow(betas[1], count))),
            .eps = Real(eps),
            .amsgrad = amsgrad};
  }
};

}  // namespace stoker::rules
