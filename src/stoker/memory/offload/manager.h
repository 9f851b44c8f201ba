#pragma once

#include "stoker/memory.h"
#include "stoker/memory/forward_hooks.h"
#include "stoker/memory/offload/activations.h"
#include "stoker/memory/offload/weights.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

/// A forward pass that is run by a plan.
class PlannedHooks final : public ForwardHooks {
 public:
  /// Either pointer may be null. The first `recomputed_blocks` calls of blocks are recomputed.
  PlannedHooks(std::shared_ptr<OffloadedWeights> weights,
               std::shared_ptr<OffloadedActivations> activations, int64_t recomputed_blocks)
      : ForwardHooks(weights || activations),
        weights_(std::move(weights)),
        activations_(std::move(activations)),
        recomputed_blocks_(recomputed_blocks) {}

  dispatch::Unpack pack(const at::Tensor& tensor) override {
    if (dispatch::Unpack fetch = weights_ ? weights_->pack(tensor) : nullptr) return fetch;
    return activations_ ? activations_->pack(tensor) : kept(tensor);
  }

  /// Call it when the forward pass has returned.
  void make_room() {
    if (activations_) activations_->make_room();
  }

  /// For a scope that spans several forward passes.
  void count_blocks_anew() { blocks_ = 0; }

 private:
  bool enter_block(std::span<const at::Tensor> /*inputs*/) override {
    make_room();
    return blocks_++ < recomputed_blocks_;
  }

  std::shared_ptr<OffloadedWeights> weights_;
  std::shared_ptr<OffloadedActivations> activations_;
  int64_t recomputed_blocks_;
  int64_t blocks_ = 0;
};

/// Keeps a run's tensors on the device or offloaded, as a plan says.
class OffloadManager {
 public:
  OffloadManager(const TrainState& train_state, OffloadStore::Options options);

  /// Moves whatever is on the wrong side, in either direction.
  void place(const TrainingPlan& plan);

  /// For a forward pass under the plan that was last placed.
  std::unique_ptr<PlannedHooks> begin_pass(int64_t recomputed_blocks);
  void end_pass();

  /// Null unless the weights are offloaded.
  std::shared_ptr<OffloadedWeights> weights() const;

  /// Made when it is first needed, so that a run which fits needs no disk.
  const std::shared_ptr<OffloadStore>& store();
  const OffloadStore* store_if_used() const { return store_.get(); }

 private:
  const TrainState& train_state_;
  OffloadStore::Options options_;
  std::shared_ptr<OffloadStore> store_;
  std::shared_ptr<OffloadedWeights> weights_;
  std::shared_ptr<OffloadedActivations> activations_;
};

}  // namespace stoker::memory
