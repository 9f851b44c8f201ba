#pragma once

// The optimizers that the fused update can stand in for: their settings as torch names them, the
// state they keep, and the rule for one step.

#include <cstdint>
#include <span>
#include <variant>

#include "stoker/kernels/update.h"

namespace stoker::optim {

struct Adam {
  static constexpr bool kCountsSteps = true;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;  ///< True makes it AdamW.
  bool amsgrad = false;
  bool maximize = false;

  std::span<const char* const> state_names() const;
  kernels::Rule rule(int64_t steps_taken) const;
};

struct Sgd {
  static constexpr bool kCountsSteps = false;

  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;

  std::span<const char* const> state_names() const;
  kernels::Rule rule(int64_t steps_taken) const;
};

using Algorithm = std::variant<Adam, Sgd>;

std::span<const char* const> state_names(const Algorithm& algorithm);
bool counts_steps(const Algorithm& algorithm);

}  // namespace stoker::optim
