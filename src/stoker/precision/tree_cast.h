#pragma once

#include "stoker/precision/casts.h"

namespace stoker::tree {

/// Casts the floating-point tensors, as a PrecisionHandler does.
inline Tree tree_cast(const Tree& tree, at::ScalarType type) { return cast_floats(tree, type); }

}  // namespace stoker::tree
