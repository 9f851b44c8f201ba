#include "stoker/engine/step_executor.h"

namespace stoker::engine {

Outcome StepExecutor::run(const Tree& batch, const Forward& forward, GradAccumulator& accumulator) {
  const auto forward_pass = [&](const Tree& inputs) {
    const dispatch::Scope tuned(context_.scope);
    return outcome_of(forward, inputs, context_.precision);
  };
  const auto copy = [](const at::Tensor& tensor) { return tensor.detach().clone(); };
  strategy_.inspect_batch(
      batch, [&] { return forward_pass(batch.map(copy)).loss.mean; },
      context_.precision.coarsest == at::kFloat ? 1e-3 : 3e-2);

  const auto on_mesh = strategy_.enter_forward();
  Outcome outcome = forward_pass(batch);
  const auto overlapped = accumulator.is_next_last() && outcome.loss.count > 0
                              ? strategy_.overlap_all_reduce(accumulator.window().parameters())
                              : nullptr;
  accumulator.backward(outcome.loss);
  return outcome;
}

const TrainingPlan& StepExecutor::plan_for(const Tree& /*batch*/, const Forward& /*forward*/,
                                           GradAccumulator& /*accumulator*/) {
  C10_THROW_ERROR(ValueError,
                  "this Accelerator has no memory_budget to plan for; set one, or call "
                  "stoker's plan() to see what a step needs");
}

void StepExecutor::describe(Report& report) const {
  if (context_.config.split_batch || context_.config.spill_dir) {
    report.features.push_back({"memory budget", "none, so split_batch and spill_dir are not used"});
  }
}

}  // namespace stoker::engine
