#pragma once

// Dropout's masks, which attention shares.

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/dispatch/route.h"
#include "stoker/dispatch/scope.h"
#include "stoker/hardware/cpu.h"

namespace stoker::ops {

/// Why `draw_mask` cannot stand in for torch's dropout with this probability, if it cannot.
std::optional<dispatch::Declined> obstacle_to_drawing(double drop);

/// Draws the mask that torch would for `size` > 0 elements, and moves its generator on as far.
/// The bits are packed into a tensor of 32-bit words. There must be no obstacle.
at::Tensor draw_mask(double drop, int64_t size);

/// input * (bit ? scale : 0), over the memory of a dense tensor. An `output` has the same layout.
at::Tensor apply_mask(Isa isa, const at::Tensor& input, const at::Tensor& words, float scale,
                      at::Tensor output = {});

inline bool changes_dropout(const dispatch::ScopeSettings& scope) {
  return scope.kernels || scope.without_dropout;
}

}  // namespace stoker::ops
