#include "stoker/quant/blocks.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

namespace stoker::quant {
namespace {

using kernels::block_size;
using kernels::divide_up;

/// A row for each block, the last padded with zeros.
at::Tensor in_blocks(const at::Tensor& values, int64_t block) {
  const int64_t padding = kernels::round_up(values.numel(), block) - values.numel();
  return at::constant_pad_nd(values, {0, padding}).view({divide_up(values.numel(), block), block});
}

at::Tensor table(at::ArrayRef<float> values, at::Device device) {
  // Unlike at::tensor, this works under a transform. Nothing writes to it.
  return at::from_blob(const_cast<float*>(values.data()), {std::ssize(values)}, at::kFloat)
      .to(device);
}

CodesAndScales to_q8_0(const at::Tensor& blocks, const at::Tensor& absmax, int64_t size) {
  // A GPU divides by a number through its reciprocal, and by a tensor exactly.
  const at::Tensor scales = absmax / absmax.new_full({1}, 127);
  const at::Tensor scaled = (blocks * scales.reciprocal()).nan_to_num(0, 0, 0);
  const at::Tensor rounded = scaled.trunc() + (2 * scaled.frac()).trunc();  // Ties away from zero.
  return {rounded.flatten().slice(0, 0, size).to(at::kChar), scales.flatten().to(at::kHalf)};
}

CodesAndScales to_nf4(const at::Tensor& blocks, const at::Tensor& absmax, int64_t size) {
  const at::Tensor divisors = absmax.clamp_min(kernels::kNf4Floor);
  const at::Tensor scaled = blocks * divisors.reciprocal();
  if (size % blocks.size(1) != 0) {  // bitsandbytes rounds a short block in another way.
    scaled[-1] = blocks[-1] / divisors[-1];
    absmax[-1] = divisors[-1];
  }
  const at::Tensor codes =
      at::bucketize(scaled, table(kernels::kNf4Bounds, blocks.device()), /*out_int32=*/true);
  const at::Tensor pairs = codes.view({codes.numel() / 2, 2}).slice(0, 0, divide_up(size, 2));
  return {(pairs.select(1, 0) * 16 + pairs.select(1, 1)).to(at::kByte), absmax.flatten()};
}

at::Tensor nf4_levels(const at::Tensor& bytes) {
  const at::Tensor codes = at::stack({bytes.floor_divide(16), bytes.remainder(16)}, 1).flatten();
  return table(kernels::kNf4Levels, bytes.device()).index_select(0, codes.to(at::kInt));
}

}  // namespace

CodesAndScales quantize_by_torch(const at::Tensor& values, Format format) {
  const at::Tensor blocks = in_blocks(values, block_size(block_format(format)));
  const at::Tensor absmax = blocks.abs().amax(1, /*keepdim=*/true);
  return (format == Format::q8_0 ? to_q8_0 : to_nf4)(blocks, absmax, values.numel());
}

at::Tensor dequantize_by_torch(const Quantized& tensor, int64_t first, int64_t size) {
  const int64_t block = block_size(block_format(tensor.format()));
  const int64_t block_bytes = block / kernels::codes_per_byte(block_format(tensor.format()));
  const int64_t begin = first / block;
  const int64_t end = divide_up(first + size, block);
  const at::Tensor bytes =
      tensor.codes().flatten().slice(0, begin * block_bytes, end * block_bytes);
  const at::Tensor levels =
      tensor.format() == Format::q8_0 ? bytes.to(at::kFloat) : nf4_levels(bytes);
  const at::Tensor scales = tensor.scales().flatten().slice(0, begin, end).to(at::kFloat);
  return (in_blocks(levels, block) * scales.unsqueeze(1)).flatten().narrow(0, first % block, size);
}

}  // namespace stoker::quant
