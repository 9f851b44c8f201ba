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

  template <class Math>
  auto step(Age /*age*/) const {
    using Real = typename Math::Real;
    using Value = typename Math::Value;
    const Real direction = maximize ? -1 : 1;
    const Real weight_factor = 1 - lr * weight_decay;
    const Real share1 = 1 - betas[0];
    const Real share2 = 1 - betas[1];
    return [=, lr = Real(lr)](Value& w, const Value& g, auto& state) {
      Value& m = state[0];
      const Value change = direction * g - m;
      w = weight_factor * w - lr * Math::sign(m + share1 * change);
      m = m + share2 * change;
    };
  }
};

}  // namespace stoker::rules
