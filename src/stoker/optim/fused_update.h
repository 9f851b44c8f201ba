#pragma once

// The second pass of an update, on tensors.

#include <optional>
#include <span>
#include <string>

#include "stoker/optim/ema.h"
#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// Averages that are to move towards their weights by `rate`.
struct Blend {
  /// Whatever the EMA refuses, it refuses here, before any weight moves. It may be null.
  static Blend of(EMA* ema);

  std::span<const Averages::Entry> entries;
  double rate = 0;
};

/// Why one of torch's optimizers had better step these slots itself, if it had.
std::optional<std::string> reason_for_own_step(std::span<const ParamState> slots);

/// Whether all of this is work for one GPU that can be skipped there, with nothing to undo on the
/// host but counts.
bool can_follow_verdict(std::span<const ParamState> slots, const Blend& blend);

/// How many slots did not suit Stoker's kernel.
struct Fallbacks {
  size_t to_fused_ops = 0;
  size_t to_plain_ops = 0;
};

/// Steps each slot with its gradient times `gradient_scale` and moves the averages, in one pass
/// over memory. State is checked and made first, so that a failure of either changes nothing.
/// A `verdict` from `judge_on_cuda` takes the place of the scale.
Fallbacks fused_update(std::span<ParamState> slots, double gradient_scale, const Blend& blend = {},
                       const at::Tensor& verdict = {});

}  // namespace stoker::optim
