#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

///     w  = (1 - lr weight_decay) w - lr sign(beta1 m + (1 - beta1) g)
///     m += (1 - beta2) (g - m)
struct Lion {
  static constexpr const char* kName = "lion";
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"exp_avg"};

  double lr = 1e-4;
  std::array<double, 2> betas{0.9, 0.99};
  double weight_decay = 0;
  bool maximize = false;

  bool keeps(int /*state*/) const { return true; }

  static const OptionTable<Lion>& options() {
    static const OptionTable<Lion> table{{"lr", &Lion::lr, at_least(0)},
                                         {"betas", &Lion::betas, below_one()},
                                         {"weight_decay", &Lion::weight_decay, at_least(0)},
                                         {"maximize", &Lion::maximize}};
    return table;
  }

  bool operator==(const Lion&) const = default;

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
