#pragma once

// The second pass of an update, on tensors.

#include <optional>
#include <span>
#include <string>

#include "stoker/optim/averages.h"
#include "stoker/optim/slot.h"

namespace stoker::optim {

/// Averages that are to move towards their weights by `rate`.
struct Blend {
  std::span<const Averages::Entry> entries;
  double rate = 0;
};

/// Why one of torch's optimizers had better step these slots itself, if it had.
std::optional<std::string> reason_for_own_step(std::span<const Slot> slots);

/// Steps each slot with its gradient times `gradient_scale` and moves the averages, in one pass
/// over memory. State is checked and made first, so that a failure of either changes nothing.
/// Returns how many slots did not suit the kernel, and took torch's ops.
size_t fused_update(std::span<Slot> slots, double gradient_scale, const Blend& blend = {});

}  // namespace stoker::optim
