#include <algorithm>

#include "stoker/core/option_formats.h"
#include "stoker/core/text.h"
#include "stoker/optimizers.h"

namespace stoker {

OptimizerConfig OptimizerConfig::from_json(std::string_view text) {
  OptimizerConfig config;
  for (const auto& [key, value] : config_entries(parse_config(text))) {
    if (key == "name") {
      assign(key, option_from_json(key, value), config.name);
    } else if (key != "scheduler") {
      config.options.emplace_back(key, option_from_json(key, value));
    } else if (!value.is_null()) {
      config.scheduler = SchedulerConfig::options().with({}, options_from_json(value));
    }
  }
  return config;
}

std::string OptimizerConfig::to_json() const {
  Json::Object entries = options_to_json(options);
  entries.emplace(entries.begin(), "name", name);
  if (scheduler) {
    entries.emplace_back("scheduler",
                         options_to_json(SchedulerConfig::options().values_of(*scheduler)));
  }
  return Json(std::move(entries)).dump(2);
}

std::string OptimizerConfig::plain_name() const {
  const std::string plain = stoker::plain_name(name);
  return plain == "fusedadamw" ? "adamw" : plain;
}

OptionValues OptimizerConfig::options_with_learning_rate() const {
  OptionValues all = options;
  if (!scheduler) return all;
  const auto given = std::ranges::find(all, "lr", &OptionValues::value_type::first);
  if (given == all.end()) {
    all.emplace_back("lr", scheduler->learning_rate);
    return all;
  }
  double lr = 0;
  assign("lr", given->second, lr);
  TORCH_CHECK_VALUE(lr == scheduler->learning_rate, "lr is ", lr,
                    ", but the SchedulerConfig's learning_rate is ", scheduler->learning_rate,
                    "; give the rate there alone");
  return all;
}

}  // namespace stoker
