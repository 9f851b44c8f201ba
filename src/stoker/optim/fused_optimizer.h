#pragma once

// What a FusedOptimizer keeps in LibTorch's groups and state.

#include "stoker/optim/param_state.h"
#include "stoker/optimizers.h"

namespace stoker::optim {

Algorithm& algorithm_of(FusedOptimizer& optimizer, size_t group);

/// The state of each parameter that has a gradient, or of `all`.
std::vector<ParamState> param_states_in(const FusedOptimizer& optimizer, bool all);
void store_in(FusedOptimizer& optimizer, std::span<const ParamState> params);

}  // namespace stoker::optim
