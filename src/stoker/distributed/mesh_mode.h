#pragma once

#include "stoker/dispatch/intercept.h"
#include "stoker/distributed/sharded_weights.h"
#include "stoker/distributed/tensor_parallel.h"

namespace stoker::distributed {

/// Lets a model that knows nothing of the mesh run on its shards. During a pass every op comes here
/// first, and those that read a split weight, or are attention over a split sequence, are taken.
class MeshMode {
 public:
  class Scope;
  class Pause;

  MeshMode(DeviceMesh& device_mesh, const Placement& placement, ShardedWeights::Request request);

  /// Routes this thread's ops, and those of a backward pass that it starts, while the result lives.
  /// Passes may nest.
  std::shared_ptr<Scope> enter();

  /// Within a pass, gives the model its shards back while the result lives.
  std::shared_ptr<Pause> pause();

  /// Null outside a pass.
  static MeshMode* current();

  DeviceMesh& device_mesh() const { return device_mesh_; }
  ShardedWeights& sharded() { return sharded_; }
  TensorParallel& tensor_parallel() { return tensor_parallel_; }

  /// Whether the op has been done, with its result in place of its arguments.
  bool take(const dispatch::BoxedOp& call);

  /// Of the present batch: whether `shard_sequence` has split it, and attention has since crossed.
  enum class Sequence : uint8_t { whole, sharded, attended };
  Sequence sequence = Sequence::whole;

 private:
  const Split* split_over_tp(const at::Tensor& tensor) const;
  void put_in_place();

  DeviceMesh& device_mesh_;
  const Placement& placement_;
  ShardedWeights sharded_;
  TensorParallel tensor_parallel_;
  std::unordered_map<const c10::StorageImpl*, const Split*> tp_shards_;
  int depth_ = 0;
};

}  // namespace stoker::distributed
