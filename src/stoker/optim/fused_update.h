#pragma once

// The second pass of an update, on tensors.

#include <optional>
#include <span>
#include <string>

#include "stoker/optim/averages.h"
#include "stoker/optim/param_state.h"

namespace stoker::optim {

/// Averages that are to move towards their weights by `one_minus_decay`.
struct AverageUpdate {
  /// Whatever the EMA refuses, it refuses here, before any weight moves. It may be null.
  static AverageUpdate of(EMA* ema);

  std::span<const Averages::Entry> entries;
  double one_minus_decay = 0;
};

/// Why one of torch's optimizers had better step these parameters itself, if it had.
std::optional<std::string> reason_for_own_step(std::span<const ParamState> params);

/// Whether all of this is work for one GPU that can be skipped there, with nothing to undo on the
/// host but counts.
bool can_skip_on_gpu(std::span<const ParamState> params, const AverageUpdate& averaging);

/// How many parameters did not suit Stoker's kernel.
struct Fallbacks {
  size_t to_fused_ops = 0;
  size_t to_plain_ops = 0;
};

/// Steps each parameter with its gradient times `gradient_scale` and moves the averages, in one
/// pass over memory. State is checked and made first, so that a failure of either changes nothing.
/// A `clip_result` from `grad_norm_on_cuda` takes the place of the scale.
Fallbacks fused_update(std::span<ParamState> params, double gradient_scale,
                       const AverageUpdate& averaging = {}, const at::Tensor& clip_result = {});

}  // namespace stoker::optim
