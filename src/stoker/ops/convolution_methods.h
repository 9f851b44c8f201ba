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

/// Whether one of Stoker's methods is faster than torch's op for this shape.
bool has_method(const kernels::ConvolutionShape& shape, int64_t groups);

/// Runs one pass by that method. Images come and go channels-last.
/// Nothing if torch's op is needed after all: on this CPU, or for values that Winograd would blur.
std::optional<at::Tensor> convolve(kernels::Pass pass, const kernels::ConvolutionShape& shape,
                                   int64_t groups, const ConvolutionTensors& tensors);

}  // namespace stoker::ops
