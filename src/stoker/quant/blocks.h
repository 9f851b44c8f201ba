#pragma once

// Quantised tensors as the kernels take them.

#include "stoker/kernels/quantize.h"
#include "stoker/quantization.h"

namespace stoker::quant {

constexpr kernels::BlockFormat block_format(Format format) {
  return format == Format::q8_0 ? kernels::BlockFormat::q8_0 : kernels::BlockFormat::nf4;
}

/// The tensor's memory, if a CPU kernel can read it.
std::optional<kernels::QuantizedBlocks> blocks_of(const Quantized& tensor);

}  // namespace stoker::quant
