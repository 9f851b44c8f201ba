#pragma once

#include "stoker/distributed/mesh.h"

namespace stoker::distributed {

/// Shard `index` of `count`, as its start and length. Shards differ in length by 1 at most.
inline std::pair<int64_t, int64_t> shard_range(int64_t length, int64_t count, int64_t index) {
  const int64_t start = length * index / count;
  return {start, length * (index + 1) / count - start};
}

/// Where one rank's shard lies in the whole tensor.
struct Box {
  /// Throws c10::ValueError, naming the tensor, if the spec cannot divide it. Only the axes that
  /// split data may divide it unevenly.
  static Box of(const std::string& name, at::IntArrayRef whole, const PartitionSpec& spec,
                const Mesh& mesh, int64_t rank);

  /// A view.
  at::Tensor within(const at::Tensor& whole) const;

  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;
};

/// Each rank's value, in the order of the ranks.
using AllGatherObject = std::function<std::vector<State>(const State& mine)>;

/// The whole tensor, from each rank's shard.
at::Tensor gather_tensor(const at::Tensor& shard, const PartitionSpec& spec, const Mesh& mesh,
                         int64_t rank, const AllGatherObject& all_gather_object);

}  // namespace stoker::distributed
