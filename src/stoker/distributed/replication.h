#pragma once

// How ranks come to hold one model between them.

#include "stoker/distributed/comm/coordinator.h"
#include "stoker/distributed/placement.h"
#include "stoker/memory/train_state.h"

namespace stoker::distributed {

/// Throws c10::ValueError on every rank unless all have the same model, optimizer and `settings`,
/// and the optimizer can step the weights as they would be split. Changes nothing.
Placement agree_on_placement(Coordinator& coordinator, const memory::TrainState& state,
                             const Mesh& mesh, const std::vector<PartitionRule>& rules,
                             const std::string& settings);

/// Gives every rank rank 0's weights, buffers and averages.
void broadcast_weights(ProcessGroup& everyone, const memory::TrainState& state);

/// Leaves this rank only its shards of the weights, their optimizer state and their averages.
void shard_state(Placement& placement, const memory::TrainState& state);

}  // namespace stoker::distributed
