#include <ATen/ops/cat.h>

#include "stoker/distributed/comm/process_group.h"
#include "stoker/distributed/partition.h"

namespace stoker::distributed {
namespace {

Tree map_with_specs(const Tree& tree, std::span<const PartitionSpec> specs, const auto& change) {
  const size_t count = tree.tensors().size();
  TORCH_CHECK_VALUE(specs.size() == 1 || specs.size() == count, "there are ", specs.size(),
                    " specs for ", count, " tensors; give one for each, or one for all");
  size_t next = 0;
  return tree.map(
      [&](const at::Tensor& tensor) { return change(tensor, specs[next++ % specs.size()]); });
}

/// Made at the first use, and again once the job is another.
ProcessGroup& everyone() {
  static auto& group = *new std::unique_ptr<ProcessGroup>;
  if (!group || group->size() != world_size() || group->rank() != rank()) {
    const auto session = std::make_shared<Session>(std::chrono::minutes(10));
    group = std::make_unique<ProcessGroup>(session, "trees", session->all_ranks(), at::kCPU);
  }
  return *group;
}

}  // namespace

Tree shard(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh) {
  return map_with_specs(tree, specs, [&](const at::Tensor& tensor, const PartitionSpec& spec) {
    return Box::of("a tensor", tensor.sizes(), spec, mesh, rank()).within(tensor).clone();
  });
}

Tree gather(const Tree& tree, std::span<const PartitionSpec> specs, const Mesh& mesh) {
  const AllGatherObject all_gather_object = [](const State& mine) {
    return all_gather_state(everyone(), mine, "gather()");
  };
  return map_with_specs(tree, specs, [&](const at::Tensor& tensor, const PartitionSpec& spec) {
    return gather_tensor(tensor, spec, mesh, rank(), all_gather_object).to(tensor.device());
  });
}

at::Tensor gather_tensor(const at::Tensor& shard, const PartitionSpec& spec, const Mesh& mesh,
                         int64_t rank, const AllGatherObject& all_gather_object) {
  TORCH_CHECK_VALUE(std::ssize(spec.dims) <= shard.dim(), "the spec '", spec.text(),
                    "' has more dimensions than a tensor of shape ", shard.sizes());
  if (mesh.size(spec.axes()) == 1) return shard;
  const std::vector<State> all = all_gather_object(shard);
  std::vector<at::Tensor> shards;
  for (const int64_t peer : mesh.peers(spec.axes(), rank)) shards.push_back(all[peer].tensor());
  // The shards of the last dimension are neighbours, so that is joined first.
  for (int64_t dim = std::ssize(spec.dims) - 1; dim >= 0; --dim) {
    const auto count = static_cast<size_t>(mesh.size(spec.dims[dim]));
    std::vector<at::Tensor> joined;
    for (size_t first = 0; first < shards.size(); first += count) {
      joined.push_back(at::cat(at::TensorList(shards).slice(first, count), dim));
    }
    shards = std::move(joined);
  }
  return shards.front();
}

}  // namespace stoker::distributed
