#pragma once

#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// What the fused kernel does for one parameter, by torch's ops: for any device, type and layout.
/// `number` keeps the parameter's rounding noise apart from other parameters'.
void step_by_torch(const ParamState& param, const kernels::Rule& rule, const at::Tensor& gradient,
                   double gradient_scale, int64_t number);

}  // namespace stoker::optim
