#pragma once

#include <cmath>

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

///     m += (1 - beta1) (g - m)
///     v  = beta2 v + (1 - beta2) g^2
///     w  = (1 - lr weight_decay) w - lr m' / (sqrt(v') + eps)
///
/// m' and v' are corrected for their start at zero. AMSGrad takes the largest v so far.
struct AdamW {
  static constexpr const char* kName = "adamw";
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};

  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0.01;
  int64_t state_bits = 32;
  bool amsgrad = false;
  bool maximize = false;
  bool decoupled_weight_decay = true;  ///< False makes it Adam, whose decay joins the gradient.

  bool keeps(int state) const { return state < 2 || amsgrad; }

  static const OptionTable<AdamW>& options() {
    static const OptionTable<AdamW> table{
        {"lr", &AdamW::lr, at_least(0)},
        {"betas", &AdamW::betas, below_one()},
        {"eps", &AdamW::eps, at_least(0)},
        {"weight_decay", &AdamW::weight_decay, at_least(0)},
        {"state_bits", &AdamW::state_bits, one_of({int64_t{32}, int64_t{8}})},
        {"amsgrad", &AdamW::amsgrad},
        {"maximize", &AdamW::maximize},
        {"decoupled_weight_decay", &AdamW::decoupled_weight_decay}};
    return table;
  }

  bool operator==(const AdamW&) const = default;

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
