#pragma once

#include "stoker/trainer/config.h"
#include "stoker/trainer/evaluation_weights.h"
#include "stoker/trainer/progress.h"

namespace stoker::trainer {

/// The weights that were scored when the monitored value was at its best. A copy is held until a
/// checkpoint has them, since a hook may change the model before that is made, or its save may
/// fail.
class BestWeights {
 public:
  static constexpr const char* kPart = "best";

  BestWeights(Accelerator& accelerator, EvaluationWeights& evaluated)
      : accelerator_(&accelerator), evaluated_(&evaluated) {}

  /// Copies this rank's share of the weights that validation uses now.
  void keep();
  void hold(State weights) { held_ = std::move(weights); }

  /// None if there is no copy.
  const State& held() const { return held_; }

  /// The same, but None too if a checkpoint that is made now has them as its model or EMA.
  State unless_current() const;

  /// From the copy, or else from the disk. Throws c10::ValueError if neither has those of `best`.
  void install(const std::optional<Best>& best, const TrainerConfig& config) const;

 private:
  Stateful model() const;

  Accelerator* accelerator_;
  EvaluationWeights* evaluated_;
  State held_;
};

}  // namespace stoker::trainer
