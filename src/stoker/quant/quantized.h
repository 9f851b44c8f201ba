#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "stoker/kernels/blocks.h"

namespace stoker::quant {

using Format = kernels::BlockFormat;

/// "q8_0" or "nf4", in any letter case. Throws c10::ValueError for any other name.
Format format_named(std::string_view name);
std::string_view name_of(Format format);

/// A tensor as codes, and a scale for each block of them in row-major order.
///
///     Format  Block  Codes                              Scales
///     q8_0    32     int8, in the tensor's shape        fp16
///     nf4     64     uint8, with the last size halved   fp32
///
/// NF4 rows of odd length do not end on a byte. Their codes and scales are both single columns,
/// which tells them from codes that have the tensor's shape.
class Quantized {
 public:
  /// Throws unless the codes and scales are those of a tensor of this shape. Without a `shape`,
  /// it is read from the codes.
  Quantized(Format format, const at::Tensor& codes, const at::Tensor& scales,
            at::OptionalIntArrayRef shape = {});

  Format format() const { return format_; }
  const at::Tensor& codes() const { return codes_; }
  const at::Tensor& scales() const { return scales_; }
  at::IntArrayRef shape() const { return shape_; }

  at::Tensor dequantize(at::ScalarType type = at::kFloat) const;

  /// `size` values in row-major order, from number `first` on.
  at::Tensor dequantize_range(int64_t first, int64_t size, at::ScalarType type) const;

  /// The memory, if a CPU kernel can read it.
  std::optional<kernels::QuantizedBlocks> blocks() const;

 private:
  Format format_;
  at::Tensor codes_;
  at::Tensor scales_;
  std::vector<int64_t> shape_;
};

/// Takes a floating-point tensor of any shape, on any device. A block comes back not finite if it
/// holds such a value, or in Q8_0 one beyond 8.3e6, whose scale fp16 cannot hold.
Quantized quantize(const at::Tensor& tensor, Format format);

/// The values that `tensor` has once quantised, with the gradient of the identity: the
/// straight-through estimator.
at::Tensor straight_through(const at::Tensor& tensor, Format format);

using CodesAndScales = std::pair<at::Tensor, at::Tensor>;

inline CodesAndScales quantize_row_q8_0(const at::Tensor& tensor) {
  const Quantized result = quantize(tensor, Format::q8_0);
  return {result.codes(), result.scales()};
}

inline CodesAndScales quantize_row_nf4(const at::Tensor& tensor) {
  const Quantized result = quantize(tensor, Format::nf4);
  return {result.codes(), result.scales()};
}

inline at::Tensor dequantize_row_q8_0(const at::Tensor& codes, const at::Tensor& scales,
                                      at::OptionalIntArrayRef shape = {}) {
  return Quantized(Format::q8_0, codes, scales, shape).dequantize();
}

inline at::Tensor dequantize_row_nf4(const at::Tensor& codes, const at::Tensor& scales,
                                     at::OptionalIntArrayRef shape = {}) {
  return Quantized(Format::nf4, codes, scales, shape).dequantize();
}

}  // namespace stoker::quant
