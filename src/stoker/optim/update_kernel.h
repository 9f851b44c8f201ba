#pragma once

// Where the update's kernels may run.

#include <optional>

#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// The build of the update's CPU kernels, or nothing if none has passed its check.
std::optional<Isa> update_isa();

/// Whether the tensor is plain, dense and fp32 or 16-bit, on a device whose kernels have passed.
bool suits_kernel(const at::Tensor& tensor);

/// A parameter whose state is prepared, as the kernels take it.
kernels::UpdateTarget target_of(const ParamState& param, const kernels::Rule& rule,
                                const at::Tensor& gradient, int64_t number);

}  // namespace stoker::optim
