#pragma once

#include <string>

#include "stoker/averages.h"
#include "stoker/optim/optimizer.h"

namespace stoker::optim {

struct UpdateSettings {
  double gradient_scale = 1;  ///< Turns the stored gradients into the true ones.
  double max_grad_norm = 0;   ///< 0 for no clipping.
  bool fused = true;
  EMA* ema = nullptr;
  /// Of these parameters' gradients, if other ranks have a share in it.
  std::function<double(std::span<const at::Tensor>)> norm;
};

struct UpdateResult {
  double grad_norm = 0;  ///< Of the true gradients, before clipping.
  size_t gradients = 0;  ///< How many parameters had one.
  /// A parameter whose gradient is not finite. If there is one, nothing was changed.
  at::Tensor not_finite;
  std::string method;              ///< For the report: "fused", or what ran instead and why.
  bool rounds_to_nearest = false;  ///< Whether the optimizer's own step took 16-bit weights.
};

/// Clips the gradients of the optimizer's `parameters`, steps it and moves the EMA. The gradients
/// may be overwritten, and must be cleared afterwards.
UpdateResult update(Optimizer& optimizer, std::span<const at::Tensor> parameters,
                    const UpdateSettings& settings);

}  // namespace stoker::optim
