#pragma once

// An element-wise optimizer is one struct in this file, listed in kernels::Rule and
// optim::Algorithm. It derives from its options, whose equation it follows, and has:
//
//   kCountsSteps   whether its state has a "step"
//   kStateNames    the arrays that it may keep for a parameter, and `keeps(i)`, whether it does
//   step<Math>()   a `Step`, which updates a weight and its state from a gradient
//
// `Math` has the types `Real` and `Value`, and `root`, `max` and `sign`. A Value is a vector in the
// CPU kernel, a float in the CUDA kernel and a whole tensor elsewhere, so a step must assign and
// never use += or its like.

#include <array>
#include <cmath>
#include <cstdint>

#include "stoker/kernels/job.h"
#include "stoker/optimizer_options.h"

namespace stoker::rules {

inline constexpr int kMaxStates = 3;

using StateNames = std::array<const char*, kMaxStates>;

/// How many optimizer steps a parameter has had.
struct StepCount {
  int64_t steps = 0;   ///< Before this one.
  bool is_new = true;  ///< Whether its state was made for this step.

  bool operator==(const StepCount&) const = default;
};

/// w = weight_factor w - learning_rate g. The last kernel of an optimizer that computes its
/// direction from whole matrices, and hands that in as the gradient.
struct Descent {
  double weight_factor = 1;
  double learning_rate = 0;

  bool operator==(const Descent&) const = default;

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, const Value& g, Value* /*state*/) const {
      w = weight_factor * w - learning_rate * g;
    }

    Real weight_factor, learning_rate;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount /*step_count*/) const {
    return {Real(weight_factor), Real(learning_rate)};
  }
};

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

struct Lion : options::Lion {
  static constexpr bool kCountsSteps = false;
  static constexpr StateNames kStateNames{"exp_avg"};

  bool keeps(int /*state*/) const { return true; }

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

struct RMSProp : options::RMSProp {
  static constexpr bool kCountsSteps = true;
  static constexpr StateNames kStateNames{"square_avg", "momentum_buffer", "grad_avg"};

  bool keeps(int state) const { return state == 0 || (state == 1 ? momentum > 0 : centered); }

  template <class Math, class Real = typename Math::Real, class Value = typename Math::Value>
  struct Step {
    STOKER_HOST_DEVICE void operator()(Value& w, Value g, Value* state) const {
      Value& v = state[0];
      Value& b = state[1];
      Value& mean = state[2];
      g = direction * g;
      if (decay != 0) g = g + decay * w;
      v = alpha * v + one_minus_alpha * g * g;
      if (centered) mean = mean + one_minus_alpha * (g - mean);
      // Under a steady gradient, rounding can take the centred variance below zero.
      g = g / (Math::root(centered ? Math::max(Real(0) * v, v - mean * mean) : v) + eps);
      if (momentum > 0) g = b = momentum * b + g;
      w = w - lr * g;
    }

    Real direction, decay, alpha, one_minus_alpha, eps, momentum, lr;
    bool centered;
  };

  template <class Math, class Real = typename Math::Real>
  Step<Math> step(StepCount /*step_count*/) const {
    return {.direction = Real(maximize ? -1 : 1),
            .decay = Real(weight_decay),
            .alpha = Real(alpha),
            .one_minus_alpha = Real(1 - alpha),
            .eps = Real(eps),
            .momentum = Real(momentum),
            .lr = Real(lr),
            .centered = centered};
  }
};

}  // namespace stoker::rules
