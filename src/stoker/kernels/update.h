#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <variant>

#include "stoker/kernels/job.h"
#include "stoker/kernels/rules/adam.h"
#include "stoker/kernels/rules/sgd.h"

namespace stoker::kernels {

/// The first pass of an update: the sum of squares of all gradients. It is finite exactly when
/// every element is.
struct SumOfSquares {
  std::span<const std::span<const float>> tensors;
  double* result = nullptr;

  template <Isa>
  void run() const;
};

/// Leaves the weight as it is, for a tensor that is only averaged.
struct NoRule {};

using Rule = std::variant<NoRule, AdamRule<false>, AdamRule<true>, SgdRule<false>, SgdRule<true>>;

inline constexpr int kMaxStates = 3;

/// One parameter. Its arrays hold their elements in the same order.
struct UpdateTarget {
  Rule rule;
  int64_t size = 0;
  float* weight = nullptr;
  const float* gradient = nullptr;
  std::array<float*, kMaxStates> state{};
  float* average = nullptr;  ///< Null for none.
};

/// The second pass: scales each gradient, applies the rule and moves the average.
struct FusedUpdate {
  std::span<const UpdateTarget> targets;
  float gradient_scale = 1;
  float average_rate = 0;  ///< 1 - decay.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
