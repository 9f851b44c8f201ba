#pragma once

// Algorithms and slots in the form of Optimizer::state_dict, with the names that torch uses.

#include "stoker/core/state.h"
#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// None if the slot has never been stepped.
State state_of(const ParamState& slot);

/// Throws c10::ValueError unless the state fits the slot's parameter and algorithm.
void load_slot(ParamState& slot, const State& state);

/// `algorithm` with those of the group's entries that are its options.
Algorithm with_saved_options(const Algorithm& algorithm, const State& group);

}  // namespace stoker::optim
