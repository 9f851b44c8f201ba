#pragma once

#include "stoker/core/options.h"

namespace stoker {

/// docs/trainer.md describes each option.
struct TrainerConfig {
  std::optional<int64_t> epochs;  ///< By default 1, or no limit if there is a `max_updates`.
  std::optional<int64_t> max_updates;
  std::optional<std::string> run_dir;
  std::optional<std::string> checkpoint_path;
  std::optional<int64_t> save_every;
  std::optional<int64_t> val_every;
  int64_t log_every = 50;
  int64_t keep_last = 2;
  std::optional<int64_t> early_stopping_patience;
  std::string monitor = "val_loss";
  std::optional<std::string> mode;  ///< By default, what the monitored name says.
  double min_delta = 0;
  bool resume = true;

  static const OptionTable<TrainerConfig>& options();
  void check_together() const;
};

}  // namespace stoker
