#pragma once

#include "stoker/core/model.h"
#include "stoker/core/tree.h"

namespace stoker {

/// Casts the floating-point leaves. In FP8, a finite value that is too large saturates.
Tree cast_floats(const Tree& tree, at::ScalarType type);

/// Casts a model's floating-point parameters in place, so that optimizers stay valid. To a type
/// under 32 bits, norm layers and buffers are not cast: running statistics would stall, and tables
/// such as rotary frequencies would lose too much.
void cast_weights(const Model& model, at::ScalarType type);

}  // namespace stoker
