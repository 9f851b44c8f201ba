#pragma once

// *Deferred* logits have a shape, strides and a history, but no memory until something reads them.
// They are intercepted, so that ops come to deferred_ops.cpp first. Anything else that asks for
// their memory, as `data_ptr()` and `numpy()` do, has them stored first.

#include <ATen/core/Tensor.h>

#include <vector>

#include "stoker/dispatch/deferred_tensor.h"

namespace stoker::ops {

using dispatch::is_deferred, dispatch::store_deferred;

/// Stores all that this thread has deferred since it made that autograd node, and still has.
void store_deferred_since(uint64_t first_node);

/// The weights that deferred logits keep alive.
std::vector<at::Tensor> weights_of_deferred();

}  // namespace stoker::ops
