#pragma once

// What a script can change about a run as it goes, and no state dictionary holds.

#include "stoker/core/model.h"
#include "stoker/optim/optimizer.h"

namespace stoker::optim {

/// Each parameter's `requires_grad`, by name.
Stateful saved_requires_grad(const OptimizerRef& optimizer, const ModelRef& model);

/// Whether each module is in training mode, by name.
Stateful saved_modes(const ModelRef& model);

/// The parameter groups that the optimizer gains from now on. Loading adds those that it lacks, if
/// it began as the saved one did. Their options and state come with the optimizer's own.
Stateful saved_added_groups(const OptimizerRef& optimizer, const ModelRef& model);

}  // namespace stoker::optim
