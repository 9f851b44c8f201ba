#pragma once

// Dropout's masks, which attention shares.

#include <ATen/core/Tensor.h>

#include "stoker/dispatch/scope.h"
#include "stoker/kernels/dropout.h"

namespace stoker::ops {

/// Whether a mask can keep elements with probability 1 - `drop`, to within 2^-25.
bool can_drop_with(double drop);

/// The next mask of torch's CPU generator, which gives one seed for it.
kernels::RandomBits next_mask(double drop);

/// Says that torch is about to draw a mask for `input`, because its ops are watched.
///
/// A recomputed block must get the mask that it first had. This and `next_mask` throw if it would
/// not, which is when a dispatch mode covers one pass and not the other.
void note_torchs_mask(const at::Tensor& input);

/// The first `count` bits, packed into a tensor of 32-bit words.
at::Tensor draw_mask(Isa isa, kernels::RandomBits bits, int64_t count);

/// input * (bit ? scale : 0), over the memory of a dense tensor. An `output` has the same layout.
at::Tensor apply_mask(Isa isa, const at::Tensor& input, const at::Tensor& words, float scale,
                      at::Tensor output = {});

inline bool changes_dropout(const dispatch::ScopeSettings& scope) {
  return scope.kernels || scope.without_dropout;
}

}  // namespace stoker::ops
