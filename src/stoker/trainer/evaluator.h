#pragma once

#include "stoker/trainer.h"
#include "stoker/trainer/evaluation_weights.h"

namespace stoker::trainer {

/// Runs a Trainer's steps over loaders that it does not train on. That leaves no trace in any
/// random generator.
class Evaluator {
 public:
  Evaluator(Trainer& trainer, const bool& is_fitting)
      : trainer_(trainer), engine_(trainer.accelerator().engine()), is_fitting_(is_fitting) {}

  // Trainer gives the contracts of these two.
  Metrics validate(const BatchesRef& loader);
  std::vector<Tree> inference(const BatchesRef& loader);

  /// Gives the model the average's weights, and BatchNorm statistics to match from `loader`.
  void finalize(SWA& swa, const BatchesRef& loader);

  EvaluationWeights& weights() { return weights_; }

 private:
  enum class Purpose : uint8_t { validation, inference, statistics };

  /// Calls `use` on each batch, prepared, in Stoker's scope and with no gradients. Ranks share out
  /// a validation's batches, and else each takes all.
  void for_each_batch(const BatchesRef& loader, Purpose purpose,
                      c10::function_ref<void(const Tree&)> use);
  Tree counted_test_step(const Tree& batch);

  Trainer& trainer_;
  engine::Engine& engine_;
  const bool& is_fitting_;
  EvaluationWeights weights_{engine_};
  engine::GuessedCounts guessed_counts_;
};

}  // namespace stoker::trainer
