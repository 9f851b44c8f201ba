#pragma once

#include <optional>
#include <string>

#include "stoker/core/json.h"
#include "stoker/core/text.h"
#include "stoker/optim/schedule.h"

namespace stoker {

/// All that OptimizerFactory needs but the parameters. In JSON:
///
///     {"name": "adamw", "weight_decay": 0.1, "scheduler": {"scheduler_type": "cosine", ...}}
struct OptimizerConfig {
  std::string name = "adamw";
  OptionValues options;
  std::optional<SchedulerConfig> scheduler;

  static OptimizerConfig from_json(std::string_view text);
  std::string to_json() const;

  /// The name as the factory knows it: "Fused_AdamW" is "adamw".
  std::string plain_name() const;

  /// `options`, with the scheduler's learning rate as "lr". Throws if it has another already.
  OptionValues options_with_rate() const;
};

}  // namespace stoker
