#pragma once

namespace stoker::ops {

/// Whether the 16-bit convolution that this thread is differentiating has its weight and bias from
/// fp32 ones, so that their gradients are to be fp32.
bool has_cast_weights();

}  // namespace stoker::ops
