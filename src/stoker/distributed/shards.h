#pragma once

// Tensor trees that are split over a mesh. Every rank must call `gather`.

#include "stoker/core/state.h"
#include "stoker/core/tree.h"
#include "stoker/distributed/partition.h"

namespace stoker::distributed {

/// This rank's part of each tensor, as a copy. `specs` has one for each, or one for all.
Tree shard(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh);

/// The reverse: the whole of each tensor, on every rank.
Tree gather(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh);

/// Each rank's value, in the order of the ranks.
using AllGatherObject = std::function<std::vector<State>(const State& mine)>;

at::Tensor gather_tensor(const at::Tensor& part, const PartitionSpec& spec, const Mesh& mesh,
                         int64_t rank, const AllGatherObject& all_gather_object);

}  // namespace stoker::distributed
