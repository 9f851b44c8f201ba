#pragma once

namespace stoker::ops {

/// Whether the convolution that this thread is running may have an fp32 weight and bias beside its
/// 16-bit images. They are to be read as if they had been cast, and their gradients are fp32.
bool layer_is_uncast();

}  // namespace stoker::ops
