#pragma once

// The two ways to read and write the block formats: by the kernels, and by torch's ops.

#include "stoker/kernels/quantize.h"
#include "stoker/quantization.h"

namespace stoker::quant {

constexpr kernels::BlockFormat block_format(Format format) {
  return format == Format::q8_0 ? kernels::BlockFormat::q8_0 : kernels::BlockFormat::nf4;
}

/// The tensor's memory, if a CPU kernel can read it.
std::optional<kernels::QuantizedBlocks> blocks_of(const Quantized& tensor);

// These two serve other devices, and the kernels are checked against them.

/// Takes fp32 values in one dimension, and gives codes and scales in one dimension.
CodesAndScales quantize_by_torch(const at::Tensor& values, Format format);

/// `size` fp32 values, from number `first` on.
at::Tensor dequantize_by_torch(const Quantized& tensor, int64_t first, int64_t size);

}  // namespace stoker::quant
