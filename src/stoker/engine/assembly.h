#pragma once

// Chooses an engine's parts from its config. They must be made in this order, since only the last
// casts or moves the model.

#include "stoker/engine/step_executor.h"

namespace stoker::engine {

std::optional<LossScaleConfig> loss_scale_for(const Context& context);

/// Also turns `verbose` off on every rank but the first.
std::unique_ptr<distributed::Strategy> make_strategy(Context& context);

data::Cursor make_cursor(const Context& context, const distributed::Strategy& strategy);

/// Casts the model to its precision, and puts it on the device or where a budget has room.
std::unique_ptr<StepExecutor> make_executor(const Context& context,
                                            distributed::Strategy& strategy);

}  // namespace stoker::engine
