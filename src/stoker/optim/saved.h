#pragma once

// Optimizers, schedulers and averages as parts of a checkpoint. The objects must outlive the
// results.

#include "stoker/averages.h"
#include "stoker/optim/optimizer.h"

namespace stoker::optim {

/// The names of the optimizer's parameters in the model. Those outside it are "#0", "#1" and so on.
std::vector<std::string> parameter_names(const Optimizer& optimizer, const Model& model);

/// Those that the optimizer trains beside the model's, such as a loss's temperature.
NamedTensors outside_parameters(const Optimizer& optimizer, const Model& model);

/// State goes by parameters' names, so their order within a group does not matter.
Stateful saved(const OptimizerRef& optimizer, const ModelRef& model);

/// Loading it may change the optimizer's learning rates, so the optimizer is loaded afterwards.
Stateful saved(const SchedulerRef& scheduler);

Stateful saved(EMA& ema);
Stateful saved(SWA& swa);

// What a script can change about a run as it goes, and no state dictionary holds.

/// Each parameter's `requires_grad`, by name.
Stateful saved_requires_grad(const OptimizerRef& optimizer, const ModelRef& model);

/// Whether each module is in training mode, by name.
Stateful saved_modes(const ModelRef& model);

/// The parameter groups that the optimizer gains from now on. Loading adds those that it lacks, if
/// it began as the saved one did. Their options and state come with the optimizer's own.
Stateful saved_added_groups(const OptimizerRef& optimizer, const ModelRef& model);

}  // namespace stoker::optim
