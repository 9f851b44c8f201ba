#pragma once

#include <cmath>
#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// Contiguous rows of logits, each with a target class that is in range or is `ignore_index`.
/// With p = softmax(row), class weights w and smoothing s, a row's loss is
///
///     -(1 - s) w[target] log p[target] - s / classes * sum over c of w[c] log p[c]
struct LogitRows {
  STOKER_HOST_DEVICE float weight_of(int64_t c) const {
    return class_weights ? class_weights[c] : 1;
  }
  STOKER_HOST_DEVICE float target_share(int64_t target) const {
    return (1 - smoothing) * weight_of(target);
  }
  STOKER_HOST_DEVICE float smoothing_share() const {
    return smoothing / static_cast<float>(classes);
  }

  int64_t rows = 0;
  int64_t classes = 0;
  Array logits;  ///< f32, bf16 or f16, as their gradients are.
  const int64_t* targets = nullptr;
  const float* class_weights = nullptr;  ///< Null for all ones.
  int64_t ignore_index = -100;
  float smoothing = 0;
};

/// log p = (logit - largest) - log_sum. The two stay apart, as their sum would round badly.
struct RowNormaliser {
  template <class Value>
  STOKER_HOST_DEVICE Value log_p(Value logit) const {
    return logit - largest - log_sum;
  }

  float largest;
  float log_sum;
};

/// The gradients of one row's logits. `total_weight` is that of all classes.
class RowGradient {
 public:
  STOKER_HOST_DEVICE RowGradient(const LogitRows& input, int64_t target, float loss_gradient,
                                 float total_weight)
      : total_weight_(total_weight) {
    if (target == input.ignore_index) return;
    on_target_ = loss_gradient * input.target_share(target);
    on_each_ = loss_gradient * input.smoothing_share();
  }

  template <class Value>
  STOKER_HOST_DEVICE Value of_other(Value p, Value class_weight) const {
    return (on_target_ + on_each_ * total_weight_) * p - on_each_ * class_weight;
  }

  /// expm1 keeps the digits of p - 1 when the prediction is confident.
  STOKER_HOST_DEVICE float of_target(float log_p, float class_weight) const {
    return on_target_ * std::expm1(log_p) +
           on_each_ * (total_weight_ * std::exp(log_p) - class_weight);
  }

 private:
  float total_weight_;
  float on_target_ = 0;
  float on_each_ = 0;
};

struct CrossEntropy {
  LogitRows input;
  float* losses = nullptr;
  RowNormaliser* normalisers = nullptr;

  template <Isa>
  void run() const;
};

struct CrossEntropyBackward {
  LogitRows input;
  const RowNormaliser* normalisers = nullptr;
  const float* loss_gradients = nullptr;  ///< One per row.
  MutableArray logit_gradients;           ///< May be the logits themselves.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
