#pragma once

// The two passes of an update, on tensors.

#include <optional>
#include <span>
#include <string>

#include "stoker/optim/ema.h"
#include "stoker/optim/optimizer.h"

namespace stoker::optim {

/// The L2 norm of all `gradients` together, which may be of any type, layout or device.
/// It is finite exactly when every element is.
double global_norm(std::span<const at::Tensor> gradients);

/// What stops `fused_update` from taking these slots, if anything does.
std::optional<std::string> obstacle_to_fusing(std::span<const Slot> slots);

/// Steps each slot with its gradient times `gradient_scale`, and moves the averages of `ema` if it
/// is not null, in one pass over memory. State that a slot lacks is made first, so that a failure
/// to allocate changes nothing.
void fused_update(std::span<Slot> slots, double gradient_scale, EMA* ema);

}  // namespace stoker::optim
