#pragma once

#include "stoker/engine/budget_keeper.h"
#include "stoker/engine/step_executor.h"

namespace stoker::engine {

/// Runs passes under the `memory_budget`'s plan, and runs again any that do not fit.
class BudgetExecutor final : public StepExecutor {
 public:
  BudgetExecutor(const Context& context, distributed::Strategy& strategy)
      : StepExecutor(context, strategy),
        keeper_(context.train_state(), context.config, *context.scope) {}

  Outcome run(const Tree& batch, const Forward& forward, GradAccumulator& accumulator) override;
  Tree evaluate(const Tree& batch, const Forward& forward) override;
  void evaluate_in_pieces(const Tree& batch, const Forward& forward, UsePiece use) override;

  std::shared_ptr<BudgetScope> enter_scope() override;
  void backward(Work pass) override;

  /// No limit applies, and new tensors are made where the plan keeps the optimizer's state.
  void optimizer_step(Work step) override;
  void after_update() override;

  const TrainingPlan* plan() const override { return &keeper_.plan(); }
  const TrainingPlan& plan_for(const Tree& batch, const Forward& forward,
                               GradAccumulator& accumulator) override;

  allocator::Spill* spill_for_copies() override { return keeper_.spill_for_copies(); }
  void add_parts(checkpoint::Parts& parts) override {
    parts.push_back({"memory", Stateful::of(keeper_), checkpoint::Part::IfAbsent::ignore});
  }
  void after_load() override { keeper_.place_tensors(); }
  void describe(Report& report) const override;

 private:
  ForwardPass pass_of(const Forward& forward) const;
  memory::Limit limit(int64_t other_bytes) const;

  /// If it runs out of memory, it is undone and gives nothing.
  std::optional<Tree> try_to_evaluate(const Tree& batch, const Forward& forward);

  /// The same pass in less memory, to the same bits: on the CPU its tensors are made on the disk,
  /// and on a GPU the weights and the optimizer's state make way.
  Tree evaluate_offloaded(const Tree& batch, const Forward& forward);

  BudgetKeeper keeper_;
  std::weak_ptr<BudgetScope> scope_;  ///< The outermost that is open.
  std::shared_ptr<int64_t> bytes_left_by_scope_ = std::make_shared<int64_t>();
  int64_t offloaded_evaluations_ = 0;
};

}  // namespace stoker::engine
