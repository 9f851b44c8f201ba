#pragma once

#include "stoker/distributed/comm/process_group.h"

namespace stoker::distributed {

/// A State as bytes, for another rank of the same job. Its tensors arrive on the CPU.
std::string to_message(const State& state);
State from_message(std::string_view message);

/// Each rank's State, for a group on the CPU.
std::vector<State> all_gather_state(ProcessGroup& group, const State& mine, const char* doing);

}  // namespace stoker::distributed
