#pragma once

// The block formats in torch's ops: for other devices, and to check the kernels against.

#include "stoker/quant/quantized.h"

namespace stoker::quant {

/// Takes fp32 values in one dimension, and gives codes and scales in one dimension.
CodesAndScales quantize_by_torch(const at::Tensor& values, Format format);

/// `size` fp32 values, from number `first` on.
at::Tensor dequantize_by_torch(const Quantized& tensor, int64_t first, int64_t size);

}  // namespace stoker::quant
