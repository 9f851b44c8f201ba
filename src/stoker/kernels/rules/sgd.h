#pragma once

#include "stoker/kernels/rules/rule.h"

namespace stoker::rules {

struct SGD : options::SGD {
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"momentum_buffer"};

  bool keeps(int /*state*/) const { return momentum != 0; }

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
