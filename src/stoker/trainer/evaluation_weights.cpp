#include "stoker/trainer/evaluation_weights.h"

#include <algorithm>

#include "stoker/core/random.h"

namespace stoker::trainer {

void EvaluationWeights::with_all(Work work) {
  with_optimizers([&] {
    std::optional<AveragedWeights> averages;
    if (EMA* const ema = engine_.context.attachments.ema; ema && !is_final_) {
      const auto on_disk = engine_.checkpointer.spill_copies();
      averages.emplace(ema->averages());
    }
    work();
  });
}

void EvaluationWeights::with_optimizers(Work work) {
  if (!is_optimizer_training_) {
    stop_training();
    return work();
  }
  start_training();  // A hook may have switched it.
  const std::vector<at::Tensor> weights = engine_.context.optimizer->parameters();
  // Switching there and back rounds, and a resumed run may validate once more than an unbroken one.
  const Stateful exact{[&] {
                         const auto on_disk = engine_.checkpointer.spill_copies();
                         return State(State::List(weights.begin(), weights.end())).snapshot();
                       },
                       [&](const State& copies) {
                         start_training();
                         for (size_t i = 0; i < weights.size(); ++i) {
                           weights[i].variable_data().copy_(copies.list()[i].tensor());
                         }
                       }};
  run_and_restore(exact, [&] {
    stop_training();
    work();
  });
}

State EvaluationWeights::full_state_dict() {
  State weights;
  with_all([&] { weights = engine_.strategy->full_state_dict(); });
  return weights;
}

void EvaluationWeights::start_training() {
  is_optimizer_training_ = engine_.context.optimizer->has_modes();
  if (is_optimizer_training_) engine_.context.optimizer->switch_mode(true);
}

void EvaluationWeights::stop_training() {
  is_optimizer_training_ = false;
  if (engine_.context.optimizer->has_modes()) engine_.context.optimizer->switch_mode(false);
}

void EvaluationWeights::adapt_checkpoint(checkpoint::Parts& parts) {
  if (!is_optimizer_training_) return;
  Stateful& model = std::ranges::find(parts, "model", &checkpoint::Part::name)->object;
  const Stateful in_training{model.save, [](const State& /*loaded as the model*/) {}};
  model.save = [this, in_training] {
    State copy;
    with_optimizers([&] { copy = in_training.save().snapshot(); });
    return copy;
  };
  parts.push_back(
      {engine::Checkpointer::kTrainingWeights, in_training, checkpoint::Part::IfAbsent::ignore});
}

void EvaluationWeights::after_loading(const State& saved) {
  is_optimizer_training_ = saved.find(engine::Checkpointer::kTrainingWeights) != nullptr;
  is_final_ = false;
}

}  // namespace stoker::trainer
