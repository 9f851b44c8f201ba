#pragma once

// Stoker's ways to convolve, on tensors and without autograd.

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/kernels/convolution.h"

namespace stoker::ops {

/// The tensors of a convolution. A pass reads two of them, and the bias if it makes the output.
struct ConvolutionTensors {
  at::Tensor input, weight, bias, output_gradient;
};

/// Runs one pass by the fastest method for its shape. Images come and go channels-last.
/// Nothing if torch's own op is faster, or is needed for values that are not finite.
std::optional<at::Tensor> convolve(kernels::Pass pass, const kernels::ConvolutionShape& shape,
                                   int64_t groups, const ConvolutionTensors& tensors);

}  // namespace stoker::ops
