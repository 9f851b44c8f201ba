#pragma once

// How the state of a run that is split over ranks is saved, so that it loads on any mesh.

#include "stoker/distributed/placement.h"

namespace stoker::distributed {

/// For a state whose tensors are kept under weights' names. It saves each shard with its place in
/// the whole, and loads from shards or from whole tensors.
Stateful with_shards(Stateful object, const Placement& placement);

/// For a dict that each rank has its own of. It saves rank 0's with all of them under "ranks". On
/// another mesh, every rank loads rank 0's, and then calls `on_other_mesh`.
Stateful of_each_rank(const Stateful& object, const Mesh& mesh, int64_t rank,
                      AllGatherObject all_gather_object, std::function<void()> on_other_mesh);

}  // namespace stoker::distributed
