#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <memory>
#include <span>

#include "stoker/core/model.h"
#include "stoker/optim/optimizer_config.h"

namespace stoker {

/// Makes optimizers and their schedulers by name. Names ignore letter case, '-' and '_'.
///
///     auto [optimizer, scheduler] = OptimizerFactory::create({"lion", {{"lr", 1e-4}}}, model);
class OptimizerFactory {
 public:
  struct Group {
    std::vector<at::Tensor> parameters;
    OptionValues options;
  };

  struct Made {
    std::unique_ptr<torch::optim::Optimizer> optimizer;
    std::unique_ptr<torch::optim::LRScheduler> scheduler;
  };

  using MakeOptimizer =
      std::function<std::unique_ptr<torch::optim::Optimizer>(std::span<const Group>)>;
  using MakeScheduler = std::function<std::unique_ptr<torch::optim::LRScheduler>(
      torch::optim::Optimizer&, const SchedulerConfig&)>;

  /// Whether weight decay applies to a parameter. Those that it spares get a group of their own.
  using DecayMask = std::function<bool(const std::string& name, const at::Tensor& parameter)>;

  static Made create(const OptimizerConfig& config, const NamedTensors& parameters,
                     const DecayMask& weight_decay_mask = {});

  static Made create(const OptimizerConfig& config, const ModelRef& model,
                     const DecayMask& weight_decay_mask = {}) {
    return create(config, model->parameters(), weight_decay_mask);
  }

  /// These throw if the name is taken.
  static void register_optimizer(const std::string& name, MakeOptimizer make);
  static void register_scheduler(const std::string& name, MakeScheduler make);
};

}  // namespace stoker
