#pragma once

#include <deque>

#include "stoker/dispatch/saved_tensors.h"
#include "stoker/distributed/comm/coordinator.h"
#include "stoker/distributed/gradient_kinds.h"
#include "stoker/distributed/mesh.h"
#include "stoker/distributed/placement.h"

namespace stoker::distributed {

/// FSDP: the weights that are split over "fsdp", all-gathered a block at a time as ops need them.
///
/// During a pass each such weight is a placeholder that has the gathered shape and no memory. A
/// block is the weights whose names agree up to their first number. Backward gathers it again, and
/// reduce-scatters its gradients as soon as it moves on to another.
class ShardedWeights {
 public:
  /// Asks for an all-gather or a reduce-scatter, which comes back to `serve` on every rank.
  using Request = std::function<void(Coordinator::Item)>;

  ShardedWeights(DeviceMesh& device_mesh, const Placement& placement, Request request);

  void serve(Coordinator::Item item);

  void put_placeholders();
  void put_shards_back();

  /// The weight that this is the placeholder of, or a view of a gathered copy of. Else null.
  const Split* behind_placeholder(const at::Tensor& tensor) const;
  const Split* gathered_as(const at::Tensor& tensor) const;

  /// The gathered weight as `type`, in a placeholder's place.
  at::Tensor gathered(const Split& split, at::ScalarType type, bool needs_gradient);

  /// For a saved view of a gathered weight, what gathers it again. Else null.
  dispatch::Unpack pack(const at::Tensor& tensor);

  /// Reduce-scatters whatever gradients are left.
  void end_backward();

  /// Whether this rank has had a gradient of that weight in this window. It may be null.
  bool has_sent_gradient(const Split* split) const;

  /// Waits for the reduce-scatters, and leaves in the shards' `grad` the sums that any rank is in.
  void hand_over_gradients(const GradientKinds& kinds);

  /// Whether any of them had been reduced with other ranks'.
  bool drop_gradients();

  /// If set, it gets each gathered weight's gradient, and nothing is reduced.
  std::function<void(const Split&, const at::Tensor&)> divert_gradients;

 private:
  struct Weight {
    const Split* split;
    int64_t dim;
    std::vector<int64_t> sizes;  ///< Once gathered.
    int64_t padded_numel;        ///< The elements of its longest shard.
    size_t block;
    at::Tensor shard;  ///< Kept here while the model has the placeholder.
    at::Tensor placeholder;
    at::Tensor whole;
    at::Tensor gradient;  ///< Of the whole, from this rank's batch.
    at::Tensor reduced;   ///< Of the shard, from all ranks'.
    bool has_sent_gradient = false;
  };

  struct Block {
    std::vector<size_t> weights;
    bool has_tied = false;
    ProcessGroup::Pending arriving;
    std::array<std::optional<size_t>, 2> followed_by;  ///< In forward, and in backward.
  };

  struct Reduction {
    std::vector<size_t> weights;
    ProcessGroup::Pending reduced;
  };

  struct Copy {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    size_t weight;
    at::ScalarType type;
  };

  const Copy* copy_under(const at::Tensor& tensor) const;
  at::Tensor shard_in_row(const at::Tensor& row, int64_t offset, const Weight& weight,
                          int64_t rank) const;
  at::Tensor shard_of_whole(const at::Tensor& whole, const Weight& weight, int64_t rank) const;
  const at::Tensor& whole_of(size_t weight);
  void start_all_gather(size_t block);
  void finish_all_gather(size_t block);
  void start_reduce_scatter(size_t block);
  void finish_reduce_scatters(size_t left);
  void take_gradient(size_t weight, const at::Tensor& gradient);

  ProcessGroup& group_;
  Request request_;
  std::vector<Weight> weights_;
  std::vector<Block> blocks_;
  std::unordered_map<const Split*, size_t> places_;
  std::unordered_map<const c10::StorageImpl*, size_t> placeholders_;
  std::vector<Copy> copies_;
  at::Tensor anchor_;  ///< A leaf that makes autograd run the gathered weights' nodes.
  std::deque<size_t> recent_;
  std::optional<size_t> wanted_;
  std::optional<size_t> open_;  ///< The block whose gradients are coming in.
  std::deque<Reduction> reductions_;
};

}  // namespace stoker::distributed
