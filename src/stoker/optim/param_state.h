#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

#include "stoker/core/state.h"
#include "stoker/core/tensors.h"
#include "stoker/optim/algorithms.h"

namespace stoker::optim {

/// A parameter with its group's settings and the state that its optimizer holds for it.
struct ParamState {
  /// `is_torchs` says that the optimizer is torch's own, whose `step()` must still accept the
  /// state.
  ParamState(at::Tensor parameter, const Algorithm& group, bool is_torchs = false);

  /// The names of the state that is kept for this parameter, and null for the rest.
  rules::StateNames state_names() const;

  /// 16-bit weights always count steps, since their rounding noise follows from the count.
  bool counts_steps() const;

  bool is_elementwise() const;

  /// Whether the state is kept in 8 bits. That of a small tensor never is.
  bool packs_state() const;

  /// Throws c10::ValueError, naming the state, if one does not fit the parameter.
  void check_state() const;

  /// Takes a saved state. Throws c10::ValueError unless it is whole and of this algorithm.
  void load_state(const NamedTensors& saved);

  /// Makes whatever state is missing, and gives the rest the right type, device and layout.
  void prepare_state();

  /// Of the state that `prepare_state` would leave.
  int64_t state_bytes() const;

  rules::StepCount step_count() const { return {steps, is_new}; }

  at::Tensor parameter;
  Algorithm algorithm;
  bool is_torchs;
  bool is_new = false;  ///< Whether `prepare_state` made the first state.
  int64_t steps = 0;
  std::array<at::Tensor, rules::kMaxStates> state;  ///< Undefined before the first step.
};

}  // namespace stoker::optim
