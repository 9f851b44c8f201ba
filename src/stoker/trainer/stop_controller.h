#pragma once

#include "stoker/trainer/fit_options.h"
#include "stoker/trainer/run.h"
#include "stoker/trainer/signals.h"

namespace stoker::trainer {

/// Decides when a fit ends: at a limit, early, at a hook's request, or for a signal. All ranks
/// decide alike.
class StopController {
 public:
  StopController(Run& run, const FitOptions& options) : run_(run), options_(options) {
    run.is_asked_to_stop = false;
  }

  /// From now on, a run that has somewhere to save stops for a signal only when it is asked.
  void catch_signals() {
    if (options_.run_dir) signals_.emplace();
  }

  /// Between batches: hears of requests and signals on any rank. Several ranks can save only
  /// between windows, so until then they go on.
  void poll();

  bool should_stop() const;

  /// As the earlier calls of a script are, when it is run again.
  bool is_past_limit() const;

  /// Throws Stopped.
  void throw_if_signalled() const;

  /// Whether an exception that is thrown now is thrown on every rank. One cannot save alone.
  bool are_all_stopping() const { return is_alone() || agreed_signal_ != 0; }

 private:
  bool is_alone() const { return run_.engine.strategy->world_size() == 1; }

  Run& run_;
  const FitOptions& options_;
  std::optional<StopSignals> signals_;
  bool is_asked_ = false;
  int agreed_signal_ = 0;
};

}  // namespace stoker::trainer
