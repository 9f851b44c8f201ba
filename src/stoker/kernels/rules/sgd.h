#pragma once

#include <array>

namespace stoker::kernels {

/// One step of SGD:
///
///     b  = momentum b + gradient_share g
///     w -= lr b, or with Nesterov's look-ahead, lr (g + momentum b)
template <bool Momentum>
struct SgdRule {
  static constexpr int kStates = Momentum ? 1 : 0;

  float direction;  ///< -1 to maximise, else 1.
  float weight_decay;
  float lr;
  float momentum;
  float gradient_share;  ///< 1 - dampening, but 1 on the first step.
  bool nesterov;

  template <class Math, class Value>
  void apply(Value& weight, Value gradient, std::array<Value, kStates>& state) const {
    gradient *= direction;
    if (weight_decay != 0) gradient += weight_decay * weight;
    if constexpr (Momentum) {
      state[0] = momentum * state[0] + gradient_share * gradient;
      gradient = nesterov ? gradient + momentum * state[0] : state[0];
    }
    weight -= lr * gradient;
  }
};

}  // namespace stoker::kernels
