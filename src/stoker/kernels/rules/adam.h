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

  template <class Math>
  auto step(Age age) const {
    using Real = typename Math::Real;
    using Value = typename Math::Value;
    const auto count = static_cast<double>(age.steps + 1);
    const Real direction = maximize ? -1 : 1;
    const Real coupled_decay = decoupled_weight_decay ? 0 : weight_decay;
    const Real weight_factor = decoupled_weight_decay ? 1 - lr * weight_decay : 1;
    const Real share1 = 1 - betas[0];
    const Real share2 = 1 - betas[1];
    const Real beta2 = betas[1];
    const Real rate = lr / (1 - std::pow(betas[0], count));
    const Real root_correction = 1 / std::sqrt(1 - std::pow(betas[1], count));
    return [=, eps = Real(eps), amsgrad = amsgrad](Value& w, Value g, auto& state) {
      auto& [m, v, largest_v] = state;
      g = direction * g;
      if (coupled_decay != 0) g = g + coupled_decay * w;
      m = m + share1 * (g - m);
      v = beta2 * v + share2 * g * g;
      if (amsgrad) largest_v = Math::max(largest_v, v);
      w = weight_factor * w -
          rate * m / (Math::root(amsgrad ? largest_v : v) * root_correction + eps);
    };
  }
};

}  // namespace stoker::rules
