#include "stoker/optim/optimizer_config.h"

#include <algorithm>

#include "stoker/core/option_formats.h"
#include "stoker/core/text.h"
#include "stoker/optim/algorithms.h"

namespace stoker {
namespace {

constexpr std::string_view kScheduler = "scheduler.";

auto find_option(auto& options, std::string_view name) {
  return std::ranges::find(options, name, &OptionValues::value_type::first);
}

/// Checks types alone.
void set(OptimizerConfig& config, std::string_view name, const OptionValue& value) {
  if (name == "name") return assign(name, value, config.name);
  if (name.starts_with(kScheduler)) {
    SchedulerConfig& scheduler = config.scheduler ? *config.scheduler : config.scheduler.emplace();
    return SchedulerConfig::options().find(name.substr(kScheduler.size())).set(scheduler, value);
  }
  if (const auto old = find_option(config.options, name); old != config.options.end()) {
    config.options.erase(old);
  }
  config.options.emplace_back(name, value);
}

}  // namespace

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
  const auto given = find_option(all, "lr");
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

std::vector<std::string> optimizer_option_names() {
  std::vector<std::string> names;
  for (const optim::Algorithm& algorithm : optim::all_algorithms()) {
    for (const auto& [name, value] : optim::options_of(algorithm)) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return names;
}

void check_options(const OptimizerConfig& config) {
  const OptionValues options = config.options_with_learning_rate();
  for (const optim::Algorithm& algorithm : optim::all_algorithms()) {
    if (optim::name_of(algorithm) == config.plain_name()) optim::with_options(algorithm, options);
  }
}

Arguments arguments_of(OptimizerConfig& config) {
  OptionValues defaults{{"name", config.name}};
  for (const std::string& name : optimizer_option_names()) {
    const auto given = find_option(config.options, name);
    defaults.emplace_back(name, given == config.options.end() ? OptionValue() : given->second);
  }
  for (const auto& [name, value] :
       SchedulerConfig::options().values_of(config.scheduler.value_or(SchedulerConfig()))) {
    defaults.emplace_back(c10::str(kScheduler, name), value);
  }
  return {defaults,
          [](std::string_view name, const OptionValue& value) {
            OptimizerConfig scratch;
            set(scratch, name, value);
          },
          [&config](const OptionValues& values) -> std::function<void()> {
            OptimizerConfig changed = config;
            for (const auto& [name, value] : values) set(changed, name, value);
            if (changed.scheduler) SchedulerConfig::options().validate(*changed.scheduler);
            check_options(changed);
            return [&config, changed] { config = changed; };
          }};
}

}  // namespace stoker
