#pragma once

#include <ATen/core/ivalue.h>
#include <torch/optim/optimizer.h>

#include "stoker/core/state.h"

namespace stoker::optim {

/// Lists are tuples. `key` names the value in errors.
State from_ivalue(const std::string& key, const c10::IValue& value);
c10::IValue to_ivalue(const State& state);

/// The state of a LibTorch optimizer that Stoker knows nothing of, by way of its own `save` and
/// `load`. Their archive exists only in memory.
State archived_state(const torch::optim::Optimizer& optimizer);
void load_archived_state(torch::optim::Optimizer& optimizer, const State& state, at::Device device);

}  // namespace stoker::optim
