#pragma once

#include "stoker/allocator/spill.h"
#include "stoker/engine/grad_accumulator.h"

namespace stoker::engine {

class BudgetScope;

/// Runs the forward and backward passes. This class runs them directly, with all the memory that
/// they ask for; BudgetExecutor runs them within a budget.
class StepExecutor {
 public:
  using Work = c10::function_ref<void()>;
  using UsePiece = c10::function_ref<void(const Tree& piece, const Tree& output)>;

  StepExecutor(const Context& context, distributed::Strategy& strategy)
      : context_(context), strategy_(strategy) {}
  virtual ~StepExecutor() = default;
  StepExecutor(const StepExecutor&) = delete;
  StepExecutor& operator=(const StepExecutor&) = delete;

  /// Both passes of one micro-batch, which is on the device.
  virtual Outcome run(const Tree& batch, const Forward& forward, GradAccumulator& accumulator);

  /// A forward pass alone, for a caller that is in a `Scope` without gradients.
  virtual Tree evaluate(const Tree& batch, const Forward& forward) { return forward(batch); }

  /// The same, in as many pieces as `split_batch` allows and a budget needs.
  virtual void evaluate_in_pieces(const Tree& batch, const Forward& forward, UsePiece use) {
    use(batch, evaluate(batch, forward));
  }

  // Around the passes of a loop that makes them itself, and around the optimizer's step.
  virtual std::shared_ptr<BudgetScope> enter_scope() { return nullptr; }
  virtual void backward(Work pass) { pass(); }
  virtual void optimizer_step(Work step) { step(); }
  virtual void after_update() {}

  virtual const TrainingPlan* plan() const { return nullptr; }
  virtual const TrainingPlan& plan_for(const Tree& batch, const Forward& forward,
                                       GradAccumulator& accumulator);

  /// Where copies of the whole training state must be made, or null if they fit in RAM.
  virtual allocator::Spill* spill_for_copies() { return nullptr; }

  virtual void add_parts(checkpoint::Parts& /*parts*/) {}
  virtual void after_load() {}
  virtual void describe(Report& report) const;

 protected:
  const Context& context_;
  distributed::Strategy& strategy_;
};

}  // namespace stoker::engine
