#pragma once

#include "stoker/core/state.h"

namespace stoker::distributed {

/// A State as bytes, for another rank of the same job. Its tensors arrive on the CPU.
std::string to_message(const State& state);
State from_message(std::string_view message);

}  // namespace stoker::distributed
