#pragma once

// How ranks come to hold one model between them, and how they save it so that it loads on any mesh.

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

/// For a state whose tensors are kept under weights' names. It saves each shard with its place in
/// the whole, and loads from shards or from whole tensors.
Stateful with_shards(Stateful object, const Placement& placement);

/// For a dict that each rank has its own of. It saves rank 0's with all of them under "ranks". On
/// another mesh, every rank loads rank 0's, and then calls `on_other_mesh`.
Stateful of_each_rank(const Stateful& object, const Mesh& mesh, int64_t rank,
                      AllGatherObject all_gather_object, std::function<void()> on_other_mesh);

}  // namespace stoker::distributed
