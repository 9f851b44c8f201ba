#pragma once

#include <array>

namespace stoker::kernels {

/// One step of Adam or AdamW, with the bias corrections folded into its constants:
///
///     m += (1 - beta1) (g - m)
///     v  = beta2 v + (1 - beta2) g^2
///     w  = weight_factor w - step_size m / (sqrt(v) root_correction + eps)
///
/// AMSGrad divides by the largest v so far, which is a third state.
template <bool AmsGrad>
struct AdamRule {
  static constexpr int kStates = AmsGrad ? 3 : 2;

  float direction;      ///< -1 to maximise, else 1.
  float coupled_decay;  ///< Adam's decay, which joins the gradient.
  float weight_factor;  ///< AdamW's decay: 1 - lr * weight_decay.
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float step_size;
  float root_correction;
  float eps;

  template <class Math, class Value>
  void apply(Value& weight, Value gradient, std::array<Value, kStates>& state) const {
    gradient *= direction;
    if (coupled_decay != 0) gradient += coupled_decay * weight;
    state[0] += one_minus_beta1 * (gradient - state[0]);
    state[1] = beta2 * state[1] + one_minus_beta2 * gradient * gradient;
    if constexpr (AmsGrad) state[2] = state[2] > state[1] ? state[2] : state[1];
    const Value denominator = Math::root(state[kStates - 1]) * root_correction + eps;
    weight = weight_factor * weight - step_size * state[0] / denominator;
  }
};

}  // namespace stoker::kernels
