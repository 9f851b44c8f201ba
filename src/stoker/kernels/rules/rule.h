#pragma once

// An element-wise optimizer is one struct in this folder, listed in kernels::Rule and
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
#include <cstdint>

#include "stoker/kernels/host_device.h"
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

}  // namespace stoker::rules
