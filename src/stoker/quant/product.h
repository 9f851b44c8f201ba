#pragma once

#include "stoker/quant/quantized.h"

namespace stoker::quant {

/// input weight^T + bias, as torch's `linear`. Neither it nor its backward pass makes a dequantised
/// copy of the weight. The result has the input's type, or autocast's.
at::Tensor linear(const at::Tensor& input, const Quantized& weight, const at::Tensor& bias = {});

/// The same for input weight + bias.
at::Tensor matmul(const at::Tensor& input, const Quantized& weight, const at::Tensor& bias = {});

}  // namespace stoker::quant
