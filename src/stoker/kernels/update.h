#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <variant>

#include "stoker/kernels/job.h"
#include "stoker/kernels/rules.h"

namespace stoker::kernels {

/// The first kernel of an update: the sum of squares of all gradients. It is finite exactly when
/// every element is.
struct SumOfSquares {
  struct Tensor {
    Array values;
    int64_t size = 0;
    const uint8_t* live_blocks = nullptr;  ///< See sum_by_index.h. Null if any may be live.
  };

  std::span<const Tensor> tensors;
  double* result = nullptr;

  template <Isa>
  void run() const;
};

using Rule = std::variant<rules::Descent, rules::AdamW, rules::Lion, rules::RMSProp, rules::SGD>;

/// One parameter. Its arrays are f32, bf16 or f16, and hold their elements in the same order.
/// low_precision_state.h says how those under 32 bits are written.
struct UpdateTarget {
  Rule rule;
  rules::StepCount step_count;
  int64_t number = 0;  ///< Keeps its rounding noise apart from other tensors'.
  int64_t size = 0;
  MutableArray weight;
  Array gradient;  ///< Null for a tensor that is only averaged.
  std::array<MutableArray, rules::kMaxStates> state;
  bool state_is_packed = false;
  float* average = nullptr;              ///< Null for none.
  const uint8_t* live_blocks = nullptr;  ///< The gradient's, or null.
};

/// torch.nn.utils.clip_grad_norm_'s factor. A `max_norm` of 0 turns clipping off.
STOKER_HOST_DEVICE double clip_factor(double norm, double max_norm) {
  return max_norm > 0 && norm + 1e-6 > max_norm ? max_norm / (norm + 1e-6) : 1.0;
}

/// One step of an exponential moving average. Where it would not be finite, as in a mask of
/// infinities, it takes the weight's value.
template <class Value>
STOKER_HOST_DEVICE Value ema_update(Value average, Value weight, float one_minus_decay) {
  const Value moved = average + one_minus_decay * (weight - average);
  return moved * 0.0F == 0.0F ? moved : weight;
}

/// The second kernel: scales each gradient, applies the rule and updates the EMA.
struct FusedUpdate {
  std::span<const UpdateTarget> targets;
  float gradient_scale = 1;
  float one_minus_decay = 0;  ///< Of the EMA.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
