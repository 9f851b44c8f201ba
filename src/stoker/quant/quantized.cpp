#include <ATen/TensorOperators.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>

#include "stoker/core/text.h"
#include "stoker/dispatch/modes.h"
#include "stoker/kernels/cuda/launch.h"
#include "stoker/quant/blocks.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/cuda.h"
#include "stoker/runtime/kernel_choice.h"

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
  if (device.is_cpu())
    return at::from_blob(const_cast<float*>(values.data()), {std::ssize(values)}, at::kFloat);
  // A copy from the host would wait for a GPU, and could not be part of a CUDA graph.
  at::Tensor filled = at::empty({std::ssize(values)}, at::device(device).dtype(at::kFloat));
  for (int64_t i = 0; i < std::ssize(values); ++i) filled[i].fill_(values[i]);
  return filled;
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

// These two serve other devices, and the kernels are checked against them.

/// Takes fp32 values in one dimension, and gives codes and scales in one dimension.
CodesAndScales quantize_by_torch(const at::Tensor& values, Format format) {
  const at::Tensor blocks = in_blocks(values, block_size(block_format(format)));
  const at::Tensor absmax = blocks.abs().amax(1, /*keepdim=*/true);
  return (format == Format::q8_0 ? to_q8_0 : to_nf4)(blocks, absmax, values.numel());
}

/// `size` fp32 values, from number `first` on.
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

constexpr std::array<std::string_view, 2> kNames{"q8_0", "nf4"};

at::ScalarType code_type(Format format) { return format == Format::q8_0 ? at::kChar : at::kByte; }
at::ScalarType scale_type(Format format) { return format == Format::q8_0 ? at::kHalf : at::kFloat; }

int64_t code_count(Format format, int64_t size) {
  return divide_up(size, kernels::codes_per_byte(block_format(format)));
}

int64_t scale_count(Format format, int64_t size) {
  return divide_up(size, kernels::block_size(block_format(format)));
}

std::vector<int64_t> shape_in(Format format, const at::Tensor& codes, const at::Tensor& scales) {
  std::vector<int64_t> shape = codes.sizes().vec();
  if (format == Format::q8_0) return shape;
  TORCH_CHECK_VALUE(scales.dim() == 1 && !shape.empty(),
                    "NF4 codes of rows of odd length do not tell their tensor's shape; pass shape");
  shape.back() *= 2;
  return shape;
}

/// Gives codes and scales of one dimension the shapes that `shape_in` reads.
Quantized shaped(Format format, const CodesAndScales& flat, at::IntArrayRef shape) {
  const auto& [codes, scales] = flat;
  if (format == Format::q8_0) return {format, codes.view(shape), scales};
  if (shape.empty() || shape.back() % 2 != 0) {
    return {format, codes.unsqueeze(1), scales.unsqueeze(1), shape};
  }
  std::vector<int64_t> halved = shape.vec();
  halved.back() /= 2;
  return {format, codes.view(halved), scales};
}

CodesAndScales quantize_by_kernel(Isa isa, const at::Tensor& values, Format format) {
  const int64_t size = values.numel();
  const at::Tensor codes = at::empty({code_count(format, size)}, code_type(format));
  const at::Tensor scales = at::empty({scale_count(format, size)}, scale_type(format));
  kernels::run(isa, kernels::QuantizeBlocks{size, runtime::array_of(values), block_format(format),
                                            codes.mutable_data_ptr(), scales.mutable_data_ptr()});
  return {codes, scales};
}

at::Tensor dequantize_by_kernel(Isa isa, const kernels::QuantizedBlocks& blocks, int64_t first,
                                int64_t size, at::ScalarType type) {
  at::Tensor values = at::empty({size}, type);
  kernels::run(isa,
               kernels::DequantizeBlocks{blocks, first, size, runtime::mutable_array_of(values)});
  return values;
}

bool quantization_agrees(Isa isa) {
  const at::Tensor values = runtime::sample({165}).pow(3);
  return std::ranges::all_of(std::array{Format::q8_0, Format::nf4}, [&](Format format) {
    const auto [codes, scales] = quantize_by_kernel(isa, values, format);
    const Quantized torchs = shaped(format, quantize_by_torch(values, format), values.sizes());
    const kernels::QuantizedBlocks ours{block_format(format), codes.const_data_ptr(),
                                        scales.const_data_ptr()};
    return codes.equal(torchs.codes().flatten()) &&
           dequantize_by_kernel(isa, ours, 3, 162, at::kFloat)
               .equal(dequantize_by_torch(torchs, 3, 162));
  });
}

constinit const runtime::KernelChoice kQuantizationChoice("quantisation", &quantization_agrees);

at::Tensor dequantize_on_gpu(const Quantized& tensor, int64_t first, int64_t size,
                             at::ScalarType type) {
  const at::Tensor& codes = tensor.codes();
  at::Tensor values = codes.new_empty({size}, type);
  const kernels::QuantizedBlocks blocks{block_format(tensor.format()), codes.const_data_ptr(),
                                        tensor.scales().const_data_ptr()};
  runtime::launch(codes.device(), {kernels::cuda::Dequantize{blocks, first, size,
                                                             runtime::mutable_array_of(values)}});
  return values;
}

constinit const runtime::CudaKernel kDequantizeKernel("dequantisation", [](c10::Device device) {
  return std::ranges::all_of(std::array{Format::q8_0, Format::nf4}, [&](Format format) {
    const Quantized torchs =
        shaped(format, quantize_by_torch(runtime::sample({4270}).pow(3), format), {4270});
    const Quantized ours(format, torchs.codes().to(device), torchs.scales().to(device));
    return dequantize_on_gpu(ours, 3, 4266, at::kFloat)
        .cpu()
        .equal(dequantize_by_torch(torchs, 3, 4266));
  });
});

bool has_gpu_kernel(const Quantized& tensor) {
  const auto is_readable = [](const at::Tensor& part) {
    return runtime::is_plain_gpu(part) && !part.key_set().has(kInterceptKey);
  };
  return is_readable(tensor.codes()) && is_readable(tensor.scales()) && !dispatch::is_traced() &&
         kDequantizeKernel.runs_on(tensor.codes().device());
}

}  // namespace

Format format_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, plain_name(name), &plain_name);
  if (found == kNames.end()) refuse_name("quantised format", name, kNames);
  return static_cast<Format>(found - kNames.begin());
}

std::string_view name_of(Format format) { return kNames[static_cast<size_t>(format)]; }

Quantized::Quantized(Format format, const at::Tensor& codes, const at::Tensor& scales,
                     at::OptionalIntArrayRef shape)
    : format_(format),
      codes_(codes.contiguous()),
      scales_(scales.detach().contiguous()),
      shape_(shape ? shape->vec() : shape_in(format, codes, scales)) {
  TORCH_CHECK_TYPE(
      codes.scalar_type() == code_type(format) && scales.scalar_type() == scale_type(format),
      name_of(format), " has ", code_type(format), " codes and ", scale_type(format),
      " scales, but got ", codes.scalar_type(), " and ", scales.scalar_type(),
      "; are they of another format, or were they cast?");
  TORCH_CHECK_VALUE(codes.device() == scales.device(), "the codes are on ", codes.device(),
                    " and their scales on ", scales.device(), "; move them together");
  const int64_t size = at::empty(shape_, at::TensorOptions(at::kMeta).dtype(at::kByte)).numel();
  TORCH_CHECK_VALUE(
      codes.numel() == code_count(format, size) && scales.numel() == scale_count(format, size),
      "a tensor of shape ", this->shape(), " has ", code_count(format, size),
      " bytes of codes and ", scale_count(format, size), " scales in ", name_of(format),
      ", but got ", codes.numel(), " and ", scales.numel(), "; are they of the same tensor?");
}

std::optional<kernels::QuantizedBlocks> blocks_of(const Quantized& tensor) {
  const at::Tensor& codes = tensor.codes();
  const at::Tensor& scales = tensor.scales();
  if (!is_plain_cpu(codes) || !is_plain_cpu(scales) || dispatch::is_traced()) return std::nullopt;
  return {{block_format(tensor.format()), codes.const_data_ptr(), scales.const_data_ptr()}};
}

at::Tensor Quantized::dequantize(at::ScalarType type) const {
  return dequantize_range(0, c10::multiply_integers(shape_), type).view(shape_);
}

at::Tensor Quantized::dequantize_range(int64_t first, int64_t size, at::ScalarType type) const {
  TORCH_CHECK_TYPE(c10::isFloatingType(type), "cannot dequantise to ", type,
                   "; ask for a floating-point type");
  TORCH_CHECK_INDEX(first >= 0 && size >= 0 && size <= c10::multiply_integers(shape_) - first,
                    "a tensor of shape ", shape(), " lacks ", size, " values from number ", first);
  TORCH_CHECK(!dispatch::is_jit_tracing(),
              "torch.jit.trace cannot record how a quantised weight is read; call "
              "dequantize_frozen(model) first");
  const at::ScalarType written = is_half(type) ? type : at::kFloat;
  if (has_gpu_kernel(*this)) return dequantize_on_gpu(*this, first, size, written).to(type);
  const std::optional<kernels::QuantizedBlocks> memory = blocks_of(*this);
  const std::optional<Isa> isa = kQuantizationChoice.get();
  if (!memory || !isa) return dequantize_by_torch(*this, first, size).to(type);
  return dequantize_by_kernel(*isa, *memory, first, size, written).to(type);
}

Quantized quantize(const at::Tensor& tensor, Format format) {
  TORCH_CHECK_TYPE(tensor.is_floating_point() && tensor.layout() == at::kStrided,
                   "only dense floating-point tensors can be quantised, but got a ",
                   tensor.toString(), "; convert it first");
  const at::Tensor values =
      tensor.detach().to(is_half(tensor) ? tensor.scalar_type() : at::kFloat).contiguous();
  const std::optional<Isa> isa = kQuantizationChoice.get();
  return shaped(format,
                isa && is_plain_cpu(values) && !dispatch::is_traced()
                    ? quantize_by_kernel(*isa, values, format)
                    : quantize_by_torch(widened(values).flatten(), format),
                tensor.sizes());
}

at::Tensor straight_through(const at::Tensor& tensor, Format format) {
  const at::Tensor rounded = quantize(tensor, format).dequantize(tensor.scalar_type());
  at::Tensor result = tensor.clone();
  result.detach().copy_(rounded);
  return result;
}

}  // namespace stoker::quant
