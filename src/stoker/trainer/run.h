#pragma once

#include "stoker/logging/json_lines.h"
#include "stoker/trainer/best_tracker.h"
#include "stoker/trainer/callbacks.h"
#include "stoker/trainer/evaluator.h"
#include "stoker/trainer/run_state.h"

namespace stoker::trainer {

/// The parts of a Trainer that outlast one call of `fit`. Loop has the others.
struct Run {
  explicit Run(Trainer& trainer)
      : engine(trainer.accelerator().engine()),
        task(trainer.task()),
        callbacks(trainer),
        evaluator(trainer, is_fitting),
        best(engine, trainer.config(), progress, evaluator.weights(), writes),
        state(engine, task, progress, log_entries, evaluator.weights(), best) {}

  /// Waits for a GPU.
  int64_t updates() const { return engine.tracker.counts().updates; }
  double learning_rate() const { return engine.context.optimizer->learning_rates().front(); }
  bool is_averaging() const { return task.swa && task.swa->count() > 0; }

  /// Counted from 1, and the last complete one if none is under way.
  int64_t current_epoch() const {
    return progress.epoch + (progress.is_epoch_over || engine.cursor.position().batch > 0 ? 1 : 0);
  }

  /// The present epoch's entry of the history, with "train_loss" first.
  Metrics epoch_summary() const { return progress.epoch_summary(learning_rate()); }

  void check_can_load() const {
    TORCH_CHECK(!is_fitting, "a checkpoint cannot be loaded during a run; load it before");
  }

  /// Takes the parts of the checkpoint `directory`, in place of any in `run_dir`.
  void load(const State& parts, const Path& directory) {
    state.restore(parts, directory);
    is_ahead_of_run_dir = true;
    planned_epochs = progress.epoch;
  }

  bool is_fitting = false;
  bool is_asked_to_stop = false;
  bool has_fitted = false;
  bool is_ahead_of_run_dir = false;  ///< Whether it has trained or loaded, and so does not resume.
  int64_t planned_epochs = 0;        ///< Where the last call was to end.
  std::string id;

  engine::Engine& engine;
  Task& task;
  Callbacks callbacks;
  std::vector<std::shared_ptr<Logger>> loggers;
  logging::LastStepsReader log_reader;
  LogEntries log_entries;
  PendingWrites writes;
  Progress progress;
  Evaluator evaluator;
  BestTracker best;
  RunState state;
};

}  // namespace stoker::trainer
