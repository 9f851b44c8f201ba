#pragma once

// Optimizers, schedulers and averages as parts of a checkpoint. The objects must outlive the
// results.

#include "stoker/core/model.h"
#include "stoker/optim/ema.h"
#include "stoker/optim/optimizer.h"
#include "stoker/optim/scheduler.h"
#include "stoker/optim/swa.h"

namespace stoker::optim {

/// The names of the optimizer's parameters in the model. Those outside it are "#0", "#1" and so on.
std::vector<std::string> parameter_names(const Optimizer& optimizer, const Model& model);

/// Those that the optimizer trains beside the model's, such as a loss's temperature.
NamedTensors outside_parameters(const Optimizer& optimizer, const Model& model);

/// State goes by parameters' names, so their order within a group does not matter.
Stateful saved(const OptimizerRef& optimizer, const ModelRef& model);

/// Loading it may change the optimizer's rates, so the optimizer is loaded afterwards.
Stateful saved(const SchedulerRef& scheduler);

Stateful saved(EMA& ema);
Stateful saved(SWA& swa);

}  // namespace stoker::optim
