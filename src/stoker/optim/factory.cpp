#include <map>
#include <mutex>

#include "stoker/core/text.h"
#include "stoker/optim/algorithms.h"
#include "stoker/optimizers.h"

namespace stoker {
namespace {

using Factory = OptimizerFactory;

template <class Make>
class Registry {
 public:
  Registry(const char* kind, std::map<std::string, Make> built_in)
      : kind_(kind), makers_(std::move(built_in)) {}

  void add(const std::string& name, Make make) {
    TORCH_CHECK_VALUE(make, "the ", kind_, " '", name, "' needs a function that makes it");
    const std::scoped_lock lock(mutex_);
    const bool is_new = makers_.emplace(plain_name(name), std::move(make)).second;
    TORCH_CHECK_VALUE(is_new, "the ", kind_, " '", name,
                      "' is registered already; choose another name");
  }

  Make find(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = makers_.find(plain_name(name)); found != makers_.end())
      return found->second;
    std::vector<std::string_view> names;
    names.reserve(makers_.size());
    for (const auto& entry : makers_) names.emplace_back(entry.first);
    refuse_name(kind_, name, names);
  }

 private:
  const char* kind_;
  std::mutex mutex_;
  std::map<std::string, Make> makers_;
};

Registry<Factory::MakeOptimizer>& optimizers() {
  static Registry<Factory::MakeOptimizer> registry("optimizer", [] {
    std::map<std::string, Factory::MakeOptimizer> makers;
    for (const optim::Algorithm& defaults : optim::all_algorithms()) {
      const std::string_view name = optim::name_of(defaults);
      makers.emplace(name, [name](std::span<const Factory::Group> groups) {
        auto made = std::make_unique<FusedOptimizer>(name, groups[0].options);
        for (const auto& [parameters, options] : groups) made->add_group(parameters, options);
        return made;
      });
    }
    return makers;
  }());
  return registry;
}

Registry<Factory::MakeScheduler>& schedulers() {
  static Registry<Factory::MakeScheduler> registry("schedule", [] {
    std::map<std::string, Factory::MakeScheduler> makers;
    for (const std::string_view name : Schedule::names()) {
      makers.emplace(name, [](torch::optim::Optimizer& optimizer, const SchedulerConfig& config) {
        return std::make_unique<LRSchedule>(optimizer, config.schedule());
      });
    }
    return makers;
  }());
  return registry;
}

}  // namespace

Factory::Made Factory::create(const OptimizerConfig& config, const NamedTensors& parameters,
                              const DecayMask& weight_decay_mask) {
  const SchedulerConfig schedule = config.scheduler.value_or(SchedulerConfig());
  SchedulerConfig::options().validate(schedule);
  const MakeOptimizer make_optimizer = optimizers().find(config.plain_name());
  const MakeScheduler make_scheduler =
      schedulers().find(schedule.scheduler_type.value_or("constant"));
  TORCH_CHECK_VALUE(!parameters.empty(),
                    "there are no parameters to optimize; register some first");

  std::vector<Group> groups(2, {{}, config.options_with_learning_rate()});
  std::erase_if(groups[1].options,
                [](const auto& option) { return option.first == "weight_decay"; });
  groups[1].options.emplace_back("weight_decay", 0.0);
  for (const auto& [name, parameter] : parameters) {
    const bool decays = !weight_decay_mask || weight_decay_mask(name, parameter);
    groups[decays ? 0 : 1].parameters.push_back(parameter);
  }
  std::erase_if(groups, [](const Group& group) { return group.parameters.empty(); });

  Made made{make_optimizer(groups)};
  made.scheduler = make_scheduler(*made.optimizer, schedule);
  return made;
}

void Factory::register_optimizer(const std::string& name, MakeOptimizer make) {
  optimizers().add(OptimizerConfig{name}.plain_name(), std::move(make));
}

void Factory::register_scheduler(const std::string& name, MakeScheduler make) {
  schedulers().add(name, std::move(make));
}

}  // namespace stoker
