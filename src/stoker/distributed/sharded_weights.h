#pragma once

#include <deque>

#include "stoker/dispatch/saved_tensors.h"
#include "stoker/distributed/comm/negotiator.h"
#include "stoker/distributed/device_mesh.h"
#include "stoker/distributed/placement.h"

namespace stoker::distributed {

/// The weights that are split over "fsdp", gathered a block at a time as ops come to need them.
///
/// During a pass each such weight is a stand-in that has the gathered shape and no memory. A block
/// is the weights whose names agree up to their first number. Backward gathers it again, and sums
/// its gradients into the shards' as soon as it moves on to another.
class ShardedWeights {
 public:
  /// Asks the agenda for a gather or a reduce, which comes back to `serve` on every rank.
  using Request = std::function<void(Negotiator::Item)>;

  ShardedWeights(DeviceMesh& device_mesh, const Placement& placement, Request request);

  void serve(Negotiator::Item item);

  void put_stand_ins();
  void put_shards_back();

  /// The weight that this is the stand-in of, or a view of a gathered copy of. Else null.
  const Split* stood_in_for(const at::Tensor& tensor) const;
  const Split* gathered_as(const at::Tensor& tensor) const;

  /// The gathered weight as `type`, in a stand-in's place.
  at::Tensor gathered(const Split& split, at::ScalarType type, bool needs_gradient);

  /// For a saved view of a gathered weight, what gathers it again. Else null.
  dispatch::Unpack pack(const at::Tensor& tensor);

  /// Sums whatever gradients are left.
  void end_backward();

  /// Waits for the sums, and leaves them in the shards' `grad`.
  void hand_over_gradients();

  /// Whether any of them had been summed with other ranks'.
  bool drop_gradients();

  /// If set, it gets each gathered weight's gradient, and nothing is summed.
  std::function<void(const Split&, const at::Tensor&)> divert_gradients;

 private:
  struct Weight {
    const Split* split;
    int64_t dim;
    std::vector<int64_t> sizes;  ///< Once gathered.
    int64_t room;                ///< The elements of its longest shard.
    size_t block;
    at::Tensor shard;  ///< Kept here while the model has the stand-in.
    at::Tensor stand_in;
    at::Tensor whole;
    at::Tensor gradient;  ///< Of the whole, from this rank's batch.
    at::Tensor sum;       ///< Of the shard, from all ranks'.
  };

  struct Block {
    std::vector<size_t> weights;
    bool has_tied = false;
    ProcessGroup::Pending arriving;
    std::array<std::optional<size_t>, 2> followed_by;  ///< In forward, and in backward.
  };

  struct Summing {
    std::vector<size_t> weights;
    ProcessGroup::Pending sum;
  };

  struct Copy {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    size_t weight;
    at::ScalarType type;
  };

  const Copy* copy_under(const at::Tensor& tensor) const;
  at::Tensor part_in(const at::Tensor& row, int64_t offset, const Weight& weight,
                     int64_t rank) const;
  at::Tensor part_of_whole(const at::Tensor& whole, const Weight& weight, int64_t rank) const;
  const at::Tensor& whole_of(size_t weight);
  void start_gather(size_t block);
  void finish_gather(size_t block);
  void start_sum(size_t block);
  void finish_sums(size_t left);
  void take_gradient(size_t weight, const at::Tensor& gradient);

  ProcessGroup& group_;
  Request request_;
  std::vector<Weight> weights_;
  std::vector<Block> blocks_;
  std::unordered_map<const Split*, size_t> places_;
  std::unordered_map<const c10::StorageImpl*, size_t> stand_ins_;
  std::vector<Copy> copies_;
  at::Tensor anchor_;  ///< A leaf that makes autograd run the gathered weights' nodes.
  std::deque<size_t> recent_;
  std::optional<size_t> wanted_;
  std::optional<size_t> open_;  ///< The block whose gradients are coming in.
  std::deque<Summing> summing_;
};

}  // namespace stoker::distributed
