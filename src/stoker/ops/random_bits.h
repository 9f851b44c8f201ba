#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/hardware/cpu.h"
#include "stoker/kernels/dropout.h"

namespace stoker::ops {

/// Whether a mask can keep elements with probability 1 - `drop`, to within 2^-25.
bool can_drop_with(double drop);

/// The next mask of torch's CPU generator, which gives one seed for it.
kernels::RandomBits next_mask(double drop);

/// The first `count` bits, packed into a tensor of 32-bit words.
at::Tensor draw_mask(Isa isa, kernels::RandomBits bits, int64_t count);

/// output = input * (bit ? scale : 0), over the memory of a dense fp32 tensor.
at::Tensor apply_mask(Isa isa, const at::Tensor& input, const at::Tensor& words, float scale);

/// The build that draws and applies masks, if any.
std::optional<Isa> mask_isa();

}  // namespace stoker::ops
