#pragma once

#include "stoker/memory/plan/plan.h"
#include "stoker/memory/planned_hooks.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

/// Keeps a run's tensors in the tiers that a plan names.
class OffloadManager {
 public:
  OffloadManager(const TrainState& subject, OffloadStore::Options options);

  /// Moves whatever is in the wrong tier, in either direction.
  void place(const TrainingPlan& plan);

  /// For a forward pass under the plan that was last settled.
  std::unique_ptr<PlannedHooks> begin_pass(int64_t recomputed_blocks);
  void end_pass();

  /// Null unless the weights are offloaded.
  std::shared_ptr<OffloadedWeights> weights() const;

  /// Made when it is first needed, so that a run which fits needs no disk.
  const std::shared_ptr<OffloadStore>& tier();
  const OffloadStore* tier_if_used() const { return tier_.get(); }

 private:
  const TrainState& subject_;
  OffloadStore::Options options_;
  std::shared_ptr<OffloadStore> tier_;
  std::shared_ptr<OffloadedWeights> weights_;
  std::shared_ptr<OffloadedActivations> activations_;
};

}  // namespace stoker::memory
