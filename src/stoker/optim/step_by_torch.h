#pragma once

#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// What the fused kernel does for one slot, by torch's ops: for any device, type and layout.
/// `number` keeps the slot's rounding noise apart from other slots'.
void step_by_torch(const ParamState& slot, const kernels::Rule& rule, const at::Tensor& gradient,
                   double gradient_scale, int64_t number);

}  // namespace stoker::optim
