#pragma once

// The state of a LibTorch optimizer that Stoker knows nothing of, by way of its own `save` and
// `load`. Their archive exists only in memory.

#include "stoker/core/state.h"

namespace torch::optim {
class Optimizer;
}

namespace stoker::optim {

State archived_state(const torch::optim::Optimizer& optimizer);
void load_archived_state(torch::optim::Optimizer& optimizer, const State& state, at::Device device);

}  // namespace stoker::optim
