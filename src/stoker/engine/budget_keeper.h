#pragma once

#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/memory/offload/manager.h"
#include "stoker/memory/plan/planner.h"
#include "stoker/memory/plan/probe.h"

namespace stoker::engine {

/// A forward pass, with neither a scope nor a plan.
using ForwardPass = std::function<Outcome(const Tree& batch)>;

memory::ProbeTarget probe_target_of(const memory::TrainState& state,
                                    const dispatch::ScopeSettings& scope,
                                    const ForwardPass& forward);

memory::PlanRequest plan_request_for(const Tree& batch, const memory::TrainState& state,
                                     const AcceleratorConfig& config,
                                     const dispatch::ScopeSettings& scope,
                                     std::optional<int64_t> budget);

/// Holds a run to its `memory_budget`: makes the plan, and makes it again when it fails.
///
/// Until there is a batch to measure, a provisional plan offloads what cannot fit in any case.
class BudgetKeeper {
 public:
  /// Also puts the model in its place, on the device or off it. Without `may_offload_state`, its
  /// provisional plan leaves the weights and the optimizer on the device.
  BudgetKeeper(memory::TrainState state, AcceleratorConfig config, dispatch::ScopeSettings scope,
               bool may_offload_state = true);

  const memory::TrainState& train_state() const { return state_; }
  const TrainingPlan& plan() const { return plan_; }
  memory::OffloadManager& offload() { return offload_; }
  const memory::OffloadManager& offload() const { return offload_; }
  int64_t budget_bytes() const { return budget_; }
  int64_t recoveries() const { return recoveries_; }

  bool needs_plan(std::span<const at::Tensor> parameters) const;

  /// Throws c10::ValueError, with the plan as it was, if the budget cannot be met.
  void plan_for(const Tree& batch, const ForwardPass& forward);

  /// Puts a plan in force, and the tensors in their places.
  void adopt(TrainingPlan plan);

  /// After a piece of `batch` has run out of memory `failures` times in a row. Throws
  /// c10::OutOfMemoryError, beginning with `cause`, if there is nothing left to try.
  void recover(const Tree& batch, const ForwardPass& forward, int failures,
               const std::string& cause);

  /// What a pass may take, beside the run's own tensors and `other_bytes`.
  memory::Limit limit(std::span<const at::Tensor> parameters, int64_t other_bytes) const;

  /// Before each update. Returns where its new tensors must be made, or null for RAM.
  allocator::Spill* prepare_update();

  /// Where copies of the whole state must be made, or null if they fit the budget.
  allocator::Spill* spill_for_copies();

  /// A plan is loaded only under the budget that it was made for. Call `place_tensors` afterwards.
  State state_dict() const;
  void load_state_dict(const State& saved);

  /// Moves whatever is not where the plan has it.
  void place_tensors();

 private:
  TrainingPlan provisional_plan() const;
  memory::Planner search(const Tree& batch, const ForwardPass& forward, int64_t budget);
  memory::Planner search_within_aim(const Tree& batch, const ForwardPass& forward);

  memory::TrainState state_;
  AcceleratorConfig config_;
  dispatch::ScopeSettings scope_;
  bool may_offload_state_;
  int64_t budget_;
  int64_t aim_;  ///< Below the budget, once that has proved to be more than there is.
  memory::OffloadManager offload_;
  memory::StaticMemory static_memory_;
  int64_t trainable_bytes_ = 0;
  int64_t missing_state_bytes_ = 0;
  TrainingPlan plan_;
  bool is_measured_ = false;
  bool has_updated_ = false;
  bool awaits_state_ = false;  ///< Whether the plan rests on a guess that the next update settles.
  int64_t recoveries_ = 0;
};

/// A sentence to follow a plan's reason, or nothing if memory never ran out.
std::string describe_recoveries(int64_t count);

}  // namespace stoker::engine
