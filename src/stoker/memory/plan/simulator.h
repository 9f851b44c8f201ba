#pragma once

#include "stoker/memory.h"
#include "stoker/memory/plan/profile.h"
#include "stoker/memory/train_state.h"

namespace stoker::memory {

/// Works out the peak of a whole update under any plan, from one profile.
class PeakSimulator {
 public:
  struct Result {
    TrainingPlan::Parts parts;
    int64_t offloaded_activation_bytes = 0;
  };

  /// The batch of `batch_bytes` is run in `pieces` of the profile's size. Both arguments that are
  /// references must outlive this.
  PeakSimulator(const Profile& profile, const StaticMemory& static_memory, int64_t batch_bytes,
                int64_t pieces, bool accumulates);

  /// Reads only what the plan recomputes and offloads.
  Result under(const TrainingPlan& plan) const;

  /// What a block saves and no other does.
  int64_t saved_bytes(size_t block) const { return replays_[block].saved_bytes; }

 private:
  struct Replay {
    int64_t peak_bytes = 0;  ///< Beyond what was live when it began.
    int64_t saved_bytes = 0;
  };

  std::vector<int64_t> gradients_under(const TrainingPlan& plan) const;
  std::vector<int64_t> working_under(const TrainingPlan& plan) const;

  const Profile& profile_;
  const StaticMemory& static_memory_;
  int64_t batch_bytes_;
  int64_t pieces_;
  bool accumulates_;
  std::vector<Replay> replays_;
};

/// The weights and the optimizer's state that a plan leaves on the device.
TrainingPlan::Parts held_under(const TrainingPlan& plan, const StaticMemory& static_memory);

}  // namespace stoker::memory
