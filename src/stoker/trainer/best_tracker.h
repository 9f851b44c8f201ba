#pragma once

#include "stoker/trainer/evaluation_weights.h"
#include "stoker/trainer/pending_writes.h"
#include "stoker/trainer/progress.h"

namespace stoker::trainer {

/// Follows the monitored value, and keeps the weights that were scored at its best. It holds a copy
/// of them until a checkpoint has them, since a hook may change the model before that is made, or
/// its save may fail.
class BestTracker {
 public:
  static constexpr const char* kPart = "best";

  BestTracker(engine::Engine& engine, const TrainerConfig& config, Progress& progress,
              EvaluationWeights& weights, PendingWrites& writes)
      : engine_(engine), config_(config), progress_(progress), weights_(weights), writes_(writes) {}

  /// Such as "min val_loss". The best of any other goal is forgotten.
  void set_goal(const std::string& goal);

  /// Takes the model as it is now for the best, and writes it to any `file`.
  void set_best(double value, int64_t epoch, const std::optional<std::string>& file);

  bool has_stopped_early() const { return progress_.is_out_of_patience(config_); }

  /// Lets go of the copy, if a checkpoint has it.
  void release_if_saved();

  /// Whether a checkpoint that is made now is to be marked as the best.
  bool is_to_be_saved();

  /// What such a checkpoint holds as `kPart`: None, if its model or EMA is the best itself.
  State part();
  void after_loading(const State& saved);

  /// From the copy, or else from the disk. Throws c10::ValueError if neither has them.
  void install();

 private:
  Stateful model() const;
  void copy_weights();

  engine::Engine& engine_;
  const TrainerConfig& config_;
  Progress& progress_;
  EvaluationWeights& weights_;
  PendingWrites& writes_;
  State copy_;  ///< This rank's share, or None.
};

}  // namespace stoker::trainer
