#pragma once

#include "stoker/trainer/batch_runner.h"
#include "stoker/trainer/run_directory.h"
#include "stoker/trainer/stop_controller.h"

namespace stoker::trainer {

/// One call of `fit` or `run`: the order in which the parts work. All that must outlast it is in
/// the Run.
class Loop {
 public:
  /// Takes the run's directory, and resumes from it.
  Loop(Run& run, FitOptions options);

  /// If it ends in an exception where the state is whole, it saves first.
  void run();

 private:
  void train();
  bool start();
  void do_what_is_due();
  void check_monitored(bool is_last = false);
  void end_epoch();
  void write_what_is_due();
  void finish(bool has_trained);
  void close(RunStatus status);

  /// For work that may throw, but cannot leave the state half changed.
  void with_whole_state(c10::function_ref<void()> work);

  Run& run_;
  Progress& progress_;
  const FitOptions options_;
  StopController stop_;  ///< Before the others, so that a signal finds them all closed.
  Display display_;
  RunDirectory directory_;
  MetricsLogger logger_;
  BatchRunner batches_;

  bool is_whole_ = false;
  bool is_save_due_ = false;
  bool has_new_best_ = false;
};

}  // namespace stoker::trainer
