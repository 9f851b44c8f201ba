#pragma once

#include "stoker/memory/plan.h"
#include "stoker/memory/planned_passage.h"
#include "stoker/memory/subject.h"

namespace stoker::memory {

/// Keeps a run's tensors in the tiers that a plan names.
class Residence {
 public:
  Residence(const Subject& subject, SlowTier::Options options);

  /// Moves whatever is in the wrong tier, in either direction.
  void settle(const TrainingPlan& plan);

  /// For a forward pass under the plan that was last settled.
  std::unique_ptr<PlannedPassage> begin_pass(int64_t recomputed_blocks);
  void end_pass();

  /// Null unless the weights are offloaded.
  std::shared_ptr<OffloadedWeights> weights() const;

  /// Made when it is first needed, so that a run which fits needs no disk.
  const std::shared_ptr<SlowTier>& tier();
  const SlowTier* tier_if_used() const { return tier_.get(); }

 private:
  const Subject& subject_;
  SlowTier::Options options_;
  std::shared_ptr<SlowTier> tier_;
  std::shared_ptr<OffloadedWeights> weights_;
  std::shared_ptr<OffloadedActivations> activations_;
};

}  // namespace stoker::memory
