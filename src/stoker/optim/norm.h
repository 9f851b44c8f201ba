#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace stoker::optim {

/// The L2 norm of all `tensors` together, which may be of any type, layout or device.
/// It is finite exactly when every element is.
double global_norm(std::span<const at::Tensor> tensors);

}  // namespace stoker::optim
