#pragma once

#include "stoker/distributed/partition.h"

namespace stoker::distributed {

/// Each rank's value, in the order of the ranks.
using AllGatherObject = std::function<std::vector<State>(const State& mine)>;

at::Tensor gather_tensor(const at::Tensor& part, const PartitionSpec& spec, const Mesh& mesh,
                         int64_t rank, const AllGatherObject& all_gather_object);

}  // namespace stoker::distributed
