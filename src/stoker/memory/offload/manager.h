#pragma once

#include "stoker/memory.h"
#include "stoker/memory/planned_hooks.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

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
