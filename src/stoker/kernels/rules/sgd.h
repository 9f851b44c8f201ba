#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

///     g += weight_decay w
///     b  = momentum b + (1 - dampening) g, but g at first
///     w -= lr b, or with Nesterov's look-ahead, lr (g + momentum b)
struct SGD {
  static constexpr const char* kName = "sgd";
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"momentum_buffer"};

  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  bool keeps(int /*state*/) const { return momentum != 0; }

  static const OptionTable<SGD>& options() {
    static const OptionTable<SGD> table{{"lr", &SGD::lr, at_least(0)},
                                        {"momentum", &SGD::momentum, at_least(0)},
                                        {"dampening", &SGD::dampening, between(0, 1)},
                                        {"weight_decay", &SGD::weight_decay, at_least(0)},
                                        {"nesterov", &SGD::nesterov},
                                        {"maximize", &SGD::maximize}};
    return table;
  }

  void check_together() const {
    TORCH_CHECK_VALUE(!nesterov || (momentum > 0 && dampening == 0),
                      "nesterov needs a momentum and no dampening, but got momentum=", momentum,
                      " and dampening=", dampening);
  }

  bool operator==(const SGD&) const = default;

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, Value g, Value* state) const {
      g = direction * g;
      if (decay != 0) g = g + decay * w;
      if (momentum != 0) {
        state[0] = momentum * state[0] + one_minus_dampening * g;
        g = nesterov ? g + momentum * state[0] : state[0];
      }
      w = w - lr * g;
    }

    Real direction, decay, momentum, one_minus_dampening, lr;
    bool nesterov;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount step_count) const {
    return {.direction = Real(maximize ? -1 : 1),
            .decay = Real(weight_decay),
            .momentum = Real(momentum),
            .one_minus_dampening = Real(step_count.is_new ? 1 : 1 - dampening),
            .lr = Real(lr),
            .nesterov = nesterov};
  }
};

}  // namespace stoker::rules
