#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace stoker::dispatch {

/// For a backward node whose gradient is mostly zeros: adds it to the sum that autograd would add
/// it to, which spares the zeros and a dense addition. That sum waits in the engine if the input
/// has other uses, or else is a leaf's `grad`. Only a contiguous fp32 sum is taken, and only where
/// no hook or other holder could tell.
///
/// `add(sum)` must add the running node's gradient for its first input. Returns what the node is
/// then to give for that input, which may be undefined, or nothing if there is no such sum.
std::optional<at::Tensor> add_to_accumulated_gradient(
    c10::function_ref<void(const at::Tensor&)> add);

/// The leaf in whose `grad` the running node's gradient for its first input will end up, if any.
at::Tensor accumulating_leaf();

}  // namespace stoker::dispatch
