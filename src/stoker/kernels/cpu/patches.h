#pragma once

#include "stoker/kernels/cpu/links.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Writes the patches of some output pixels, in fp32 and `stride` apart, on the calling thread.
void gather_patches(const ConvolutionShape& shape, Array images, Range pixels, float* patches,
                    int64_t stride);

}  // namespace stoker::kernels::inline STOKER_ISA
