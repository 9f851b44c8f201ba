#pragma once

#include "stoker/engine/engine.h"

namespace stoker::trainer {

/// The weights that a run is judged by. They are the EMA's if there is one. A schedule-free
/// optimizer, too, trains at other weights than it evaluates at.
class EvaluationWeights {
 public:
  using Work = c10::function_ref<void()>;

  explicit EvaluationWeights(engine::Engine& engine) : engine_(engine) {}

  /// Runs `work` while the model holds them, and then puts its own back bit for bit.
  void with_all(Work work);

  /// The same, with the EMA left out.
  void with_optimizers(Work work);

  /// A copy of them, whole and on the CPU.
  State full_state_dict();

  /// Switch an optimizer that has modes.
  void start_training();
  void stop_training();

  /// The model has been given weights that are to be judged as they are, until it trains again.
  void set_final(bool is_final) { is_final_ = is_final; }
  bool is_final() const { return is_final_; }

  /// Has a checkpoint's "model" be fit for evaluation, by moving the others to a part of their own.
  void adapt_checkpoint(checkpoint::Parts& parts);
  void after_loading(const State& saved);

 private:
  engine::Engine& engine_;
  bool is_optimizer_training_ = false;
  bool is_final_ = false;
};

}  // namespace stoker::trainer
