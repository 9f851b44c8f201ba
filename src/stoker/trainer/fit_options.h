#pragma once

#include "stoker/trainer.h"

namespace stoker::trainer {

/// What one call of `fit` or `run` is to do. Its paths are absolute, since the program may change
/// its working directory meanwhile.
struct FitOptions {
  /// Throws c10::ValueError for options that do not fit the task or the scheduler.
  static FitOptions of(const TrainerConfig& config, std::optional<int64_t> epochs, const Task& task,
                       const SchedulerRef& scheduler);

  TrainerConfig config;
  std::optional<int64_t> epochs;  ///< From the start of the run.
  std::optional<Path> run_dir;
  std::string monitor;
  std::string mode;  ///< "min" or "max".
};

}  // namespace stoker::trainer
