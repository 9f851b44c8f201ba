#pragma once

#include <functional>

#include "stoker/memory/plan/profile.h"

namespace stoker::memory {

/// What is to be planned.
struct PlanRequest {
  int64_t rows;
  int64_t batch_bytes;
  int64_t grad_accum_steps;
  std::optional<int64_t> budget_bytes;
  bool recomputes_all;  ///< As `gradient_checkpointing` asks.
  bool may_split;
  bool has_batch_norm;  ///< Then the batch is not split, whatever `may_split` says.
  bool use_amp;
  bool is_on_cpu;
  bool may_offload_state = true;  ///< The optimizer's, and the weights.
};

/// Chooses the cheapest plan that fits. It is a pure function of the profiles, with costs counted
/// and not timed, so that a run makes the same plan each time.
class Planner {
 public:
  /// Gives nothing if a pass over so many rows is too large even to measure.
  using Profiles = std::function<std::optional<Profile>(int64_t rows)>;

  Planner(const PlanRequest& request, const StaticMemory& static_memory, const Profiles& profiles);

  const std::optional<TrainingPlan>& cheapest() const { return cheapest_; }

  /// Of all that were looked at. Nothing if no size could be measured.
  const std::optional<TrainingPlan>& smallest() const { return smallest_; }

  /// That nothing fits, with the smallest budget that would.
  std::string shortfall() const;

  /// The same, and the options of an Accelerator that would lower that.
  std::string refusal() const;

  /// The whole batch, and then any pieces that divide it, largest first.
  static std::vector<int64_t> sizes_for(const PlanRequest& request);

  /// The least budget that is taken to hold a simulated peak, if that is not exact.
  static int64_t with_margin(int64_t peak_bytes);

 private:
  void consider_all(const Profile& profile);
  void consider(TrainingPlan plan, const PeakSimulator& simulator, const Profile& profile);
  double cost_of_splitting(const Profile& profile, int64_t pieces) const;
  double cost_of(const TrainingPlan& plan, const PeakSimulator& simulator,
                 const Profile& profile) const;
  std::string explain(const TrainingPlan& plan, const Profile& profile) const;

  PlanRequest request_;
  StaticMemory static_memory_;
  std::optional<int64_t> plain_peak_;
  std::optional<TrainingPlan> cheapest_;
  std::optional<TrainingPlan> smallest_;
  double lowest_cost_ = 0;
  bool has_blocks_ = false;
};

}  // namespace stoker::memory
