#pragma once

#include "stoker/engine/config.h"
#include "stoker/engine/loss.h"
#include "stoker/engine/report.h"
#include "stoker/memory/offload/manager.h"
#include "stoker/memory/plan/planner.h"
#include "stoker/memory/plan/probe.h"

namespace stoker {

/// A forward pass, with neither a scope nor a plan.
using ForwardPass = std::function<Outcome(const Tree& batch)>;

memory::ProbeTarget trial_of(const memory::TrainState& subject,
                             const dispatch::ScopeSettings& scope, const ForwardPass& forward);

memory::PlanRequest question_about(const Tree& batch, const memory::TrainState& subject,
                                   const AcceleratorConfig& config,
                                   const dispatch::ScopeSettings& scope,
                                   std::optional<int64_t> budget);

/// Holds an Accelerator to its `memory_budget`: makes the plan, and makes it again when it fails.
///
/// Until there is a batch to measure, a provisional plan offloads what cannot fit in any case.
class BudgetKeeper {
 public:
  /// Also puts the model in its place, on the device or off it.
  BudgetKeeper(memory::TrainState subject, AcceleratorConfig config, dispatch::ScopeSettings scope);

  const memory::TrainState& subject() const { return subject_; }
  const TrainingPlan& plan() const { return plan_; }
  memory::OffloadManager& residence() { return residence_; }

  bool needs_plan(std::span<const at::Tensor> parameters) const;

  /// Throws c10::ValueError, with the plan as it was, if the budget cannot be met.
  void plan_for(const Tree& batch, const ForwardPass& forward);

  /// After a piece of `batch` has run out of memory `failures` times in a row. Throws
  /// c10::OutOfMemoryError, beginning with `cause`, if there is nothing left to try.
  void recover(const Tree& batch, const ForwardPass& forward, int failures,
               const std::string& cause);

  /// What a pass may take, beside the run's own tensors and `other_bytes`.
  memory::Limit limit(std::span<const at::Tensor> parameters, int64_t other_bytes) const;

  /// The plan and the limit, for a loop of the user's own. They hold while the result lives.
  std::shared_ptr<void> enter_scope();
  std::shared_ptr<void> enter_backward();

  /// A pass without gradients, within a scope. If it runs out of memory, it is undone and gives
  /// nothing.
  std::optional<Tree> try_to_evaluate(const Tree& batch, const Forward& forward);

  /// The same pass in less memory, to the same bits: on the CPU its tensors are born on the disk,
  /// and on a GPU the weights and the optimizer's state make way.
  Tree evaluate_offloaded(const Tree& batch, const Forward& forward);

  /// While the result lives, no limit applies, and what is made is born in the state's tier.
  std::shared_ptr<void> enter_update();

  /// Starts the count anew for a scope that goes on.
  void after_update();

  /// Where copies of the whole state must be made, or null if they fit the budget.
  allocator::Spill* spill_for_copies();

  /// A plan is loaded only under the budget that it was made for. Call `settle` afterwards.
  State state_dict() const;
  void load_state_dict(const State& state);
  void settle();

  void describe(Report& report) const;

 private:
  struct Entered;

  TrainingPlan provisional_plan() const;
  memory::Planner search(const Tree& batch, const ForwardPass& forward, int64_t budget);
  memory::Planner search_within_aim(const Tree& batch, const ForwardPass& forward);
  void adopt(TrainingPlan plan);

  memory::TrainState subject_;
  AcceleratorConfig config_;
  dispatch::ScopeSettings scope_;
  int64_t budget_;
  int64_t aim_;  ///< Below the budget, once that has proved to be more than there is.
  memory::OffloadManager residence_;
  memory::StaticMemory holdings_;
  int64_t trainable_bytes_ = 0;
  int64_t missing_state_bytes_ = 0;
  TrainingPlan plan_;
  bool is_measured_ = false;
  bool has_updated_ = false;
  bool awaits_state_ = false;  ///< Whether the plan rests on a guess that the next update settles.
  int64_t recoveries_ = 0;
  int64_t offloaded_evaluations_ = 0;
  std::weak_ptr<Entered> entered_;
  std::shared_ptr<int64_t> left_by_scope_ = std::make_shared<int64_t>();
};

}  // namespace stoker
