#pragma once

#include "stoker/trainer/display.h"
#include "stoker/trainer/metrics_logger.h"
#include "stoker/trainer/window_start.h"

namespace stoker::trainer {

/// Moves a fit on by one batch, with all ranks in lockstep, and keeps its place in the Progress.
class BatchRunner {
 public:
  BatchRunner(Run& run, const FitOptions& options, MetricsLogger& logger, Display& display)
      : run_(run), engine_(run.engine), options_(options), logger_(logger), display_(display) {}

  /// After an epoch's last batch, it flushes and marks the epoch as over.
  void train_next();

  /// Waits for any update that a GPU is making, and brings the place and the means up to date.
  void synchronize();

  /// Whether no periodic work is due, whatever becomes of that update, so that nothing need wait.
  bool can_run_ahead() const;

 private:
  /// Returns whether the epoch is over. A rank may have no batch while others have.
  bool train_on(const std::optional<Tree>& batch);
  Tree step_on(const Tree& batch);
  void finish_epoch();

  /// If `work` throws, rolls back to the window's start, or if its update is made, calls `if_made`.
  void rolling_back_on_error(c10::function_ref<void()> work,
                             const std::function<void()>& if_made = {});

  Run& run_;
  engine::Engine& engine_;
  const FitOptions& options_;
  MetricsLogger& logger_;
  Display& display_;
  std::optional<WindowStart> window_start_;
  int64_t attempts_before_epoch_ = -1;
};

}  // namespace stoker::trainer
