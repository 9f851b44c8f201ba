#pragma once

#include "stoker/trainer/best_tracker.h"
#include "stoker/trainer/log_entries.h"

namespace stoker::trainer {

/// What a Trainer adds to the engine's checkpoint.
class RunState {
 public:
  RunState(engine::Engine& engine, const Task& task, Progress& progress, LogEntries& log_entries,
           EvaluationWeights& weights, BestTracker& best)
      : engine_(engine),
        task_(task),
        progress_(progress),
        log_entries_(log_entries),
        weights_(weights),
        best_(best) {}

  /// The engine's and its own.
  checkpoint::Parts parts();

  /// It may be an Accelerator's checkpoint.
  void restore(const State& saved, const Path& directory);

  /// As the script gave them, before any checkpoint was loaded.
  const State& given_settings();

 private:
  engine::Engine& engine_;
  const Task& task_;
  Progress& progress_;
  LogEntries& log_entries_;
  EvaluationWeights& weights_;
  BestTracker& best_;
  State given_settings_;
};

}  // namespace stoker::trainer
