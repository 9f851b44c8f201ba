#include <iomanip>
#include <sstream>

#include "stoker/memory.h"
#include "stoker/memory/plan/budget.h"

namespace stoker {
namespace {

void for_each_part(auto& parts, const auto& use) {
  use("weights", parts.weights);
  use("gradients", parts.gradients);
  use("optimizer", parts.optimizer);
  use("batch", parts.batch);
  use("activations", parts.activations);
  use("working", parts.working);
}

void for_each_field(auto& plan, const auto& use) {
  use("batch_size", plan.batch_size);
  use("grad_accum_steps", plan.grad_accum_steps);
  use("splits_batch", plan.splits_batch);
  use("recomputed_blocks", plan.recomputed_blocks);
  use("offload_optimizer", plan.offload_optimizer);
  use("offload_weights", plan.offload_weights);
  use("kept_activation_bytes", plan.kept_activation_bytes);
  use("prefetch_bytes", plan.prefetch_bytes);
  use("use_amp", plan.use_amp);
  use("budget_bytes", plan.budget_bytes);
  use("reason", plan.reason);
  for_each_part(plan.parts, use);
}

}  // namespace

bool TrainingPlan::acts_like(const TrainingPlan& other) const {
  const auto acts = [](const TrainingPlan& plan) {
    return std::tuple(plan.splits_batch ? plan.batch_size : 0, plan.recomputed_blocks,
                      plan.offload_optimizer, plan.offload_weights, plan.kept_activation_bytes,
                      plan.prefetch_bytes);
  };
  return acts(*this) == acts(other);
}

std::string TrainingPlan::text() const {
  std::ostringstream text;
  text << reason;
  const auto row = [&](const char* name, int64_t bytes) {
    text << "\n  " << std::left << std::setw(12) << name << std::right << std::setw(12)
         << memory::in_units(bytes);
  };
  for_each_part(parts, row);
  row("peak", peak_bytes());
  return text.str();
}

State TrainingPlan::state_dict() const {
  OptionValues values;
  for_each_field(*this, [&](const char* name, const auto& field) {
    values.emplace_back(name, value_of(field));
  });
  return State::of(values);
}

void TrainingPlan::load_state_dict(const State& state) {
  TrainingPlan loaded;
  for_each_field(loaded,
                 [&](const char* name, auto& field) { assign(name, state[name].option(), field); });
  at_least(1).check("batch_size", loaded.batch_size);
  *this = std::move(loaded);
}

}  // namespace stoker
