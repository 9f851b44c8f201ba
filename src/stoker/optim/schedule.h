#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stoker/core/options.h"
#include "stoker/core/text.h"

namespace stoker {

/// The shape of a learning-rate schedule. The rate rises in a line from 0 over `warmup_steps`,
/// which count within `total_steps`. It then falls to `min_lr` at `total_steps`, and stays there.
///
/// "onecycle" with no warm-up rises as torch's OneCycleLR does, and like it ends one step sooner.
struct Schedule {
  std::string name = "constant";
  int64_t warmup_steps = 0;
  std::optional<int64_t> total_steps;
  std::optional<double> max_lr;  ///< The peak of the group with the highest rate; by default, that.
  double min_lr = 0;

  static const OptionTable<Schedule>& options();
  static std::span<const std::string_view> names();
  void check_together() const;

  /// Whether the step that makes `steps` leaves the rates alone, so that edits to them last.
  bool rests_at(int64_t steps) const {
    return steps > warmup_steps && plain_name(name) == "constant";
  }

  /// Each group's rate after `steps` updates. Groups keep the proportions of their `base_rates`.
  std::vector<double> rates(int64_t steps, const std::vector<double>& base_rates) const;
};

/// A schedule as OptimizerFactory and configuration files describe it.
struct SchedulerConfig {
  std::optional<std::string> scheduler_type;  ///< Nothing is "constant".
  double learning_rate = 5e-5;
  std::optional<double> learning_rate_end;
  std::optional<int64_t> warmup_steps;
  std::optional<int64_t> steps;

  static const OptionTable<SchedulerConfig>& options();

  /// Throws unless it describes one of Stoker's own schedules.
  Schedule schedule() const;
};

}  // namespace stoker
