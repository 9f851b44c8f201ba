// Which way of convolving is fastest for a shape and a type on this CPU.

#include <algorithm>

#include "stoker/ops/convolution_methods.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

using kernels::Axis;
using kernels::ConvolutionShape;

bool suits_winograd(const ConvolutionShape& shape) {
  const auto fits = [](const Axis& axis) {
    return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.padding <= 2;
  };
  // With fewer tiles, transforming the filters costs more than the tiles save. Thin images waste
  // most of each tile.
  const int64_t tiles =
      kernels::divide_up(shape.y.output, 4) * kernels::divide_up(shape.x.output, 4);
  return fits(shape.y) && fits(shape.x) &&
         std::min(shape.input_channels, shape.output_channels) >= 12 &&
         shape.samples * tiles >= 24 && 2 * shape.y.output * shape.x.output >= 16 * tiles;
}

bool is_strided(const ConvolutionShape& shape) { return shape.y.stride * shape.x.stride > 1; }

/// oneDNN's direct convolution does as well on a dense layer with many channels on both sides, and
/// better where a row of taps is too short to copy by vectors.
bool suits_streaming(const ConvolutionShape& shape) {
  using kernels::Streamed;
  const int64_t weights = shape.depth() * shape.output_channels;
  if (std::max(shape.depth(), shape.output_channels) > Streamed::kMaxDepth ||
      shape.output_pixels() < 1024)
    return false;
  if (shape.is_pointwise()) return weights <= 32 * 1024;
  const int64_t run = shape.x.kernel * shape.input_channels;
  return weights <= 96 * 1024 && run >= 8 &&
         shape.x.output * (run + 16) <= Streamed::kMaxRowFloats &&
         (is_strided(shape) || std::min(shape.input_channels, shape.output_channels) < 32);
}

/// Whether the patches fit in cache: all at once, or with `many_chunks`, an image's at a time. A
/// pointwise layer stores none.
bool patches_fit(const ConvolutionShape& shape, bool many_chunks) {
  return shape.is_pointwise() || shape.output_pixels() * shape.depth() <=
                                     (many_chunks ? 2 * shape.samples : 1) * kPatchChunkElements;
}

/// Patches pay where each is used for many filters, and either they overlap little or all fit in
/// cache.
bool suits_patches(const ConvolutionShape& shape) {
  return (shape.is_pointwise() || shape.output_channels >= 128) &&
         patches_fit(shape, is_strided(shape));
}

/// What a matmul of this type multiplies with.
Isa multipliers_for(at::ScalarType type) {
  return type == at::kBFloat16 ? runtime::tile_isa() : Isa::portable;
}

/// Whether a bf16 tile beats the methods that multiply in fp32. A narrow layer is bound by memory,
/// and streaming fuses its norms. AVX-512 BF16 only doubles the speed, as Winograd does.
bool suits_bf16_tile(const ConvolutionShape& shape, Isa tile) {
  const int64_t narrowest = std::min(shape.depth(), shape.output_channels);
  if (has_amx(tile)) return narrowest >= 32;
  return has_bf16(tile) && narrowest >= 64 && !suits_winograd(shape);
}

}  // namespace

std::optional<ConvolutionMethod> method_for_images(const ConvolutionShape& shape, int64_t groups,
                                                   at::ScalarType type) {
  if (groups > 1) {
    const bool suits = groups >= 8 && groups == shape.input_channels &&
                       groups == shape.output_channels &&
                       (type == at::kFloat || kernels::Depthwise::keeps_rows(shape));
    return suits ? std::optional(ConvolutionMethod::depthwise) : std::nullopt;
  }
  if (runtime::leaves_matmuls_to_torch(type)) return std::nullopt;
  const Isa tile = multipliers_for(type);
  if (suits_bf16_tile(shape, tile)) {
    if (patches_fit(shape, is_strided(shape) || shape.output_channels >= 256)) {
      return ConvolutionMethod::patches;
    }
    // oneDNN has the same instructions, and stores no patches.
    if (runtime::is_native_in_torch(type)) return std::nullopt;
  }
  if (suits_winograd(shape)) return ConvolutionMethod::winograd;
  if (suits_streaming(shape)) return ConvolutionMethod::streamed;
  // In bf16, oneDNN keeps memory for each shape, which a small layer does not repay.
  if (suits_patches(shape) || (has_bf16(tile) && patches_fit(shape, false))) {
    return ConvolutionMethod::patches;
  }
  return std::nullopt;
}

std::optional<ConvolutionMethod> method_for_sequences(const ConvolutionShape& shape, int64_t groups,
                                                      at::ScalarType type) {
  constexpr int64_t kMaxPatchElements = int64_t{32} << 20;
  if (runtime::leaves_matmuls_to_torch(type) && groups == 1) return std::nullopt;
  const int64_t depth = shape.depth() / groups;
  if (shape.output_channels % groups == 0 && shape.output_channels / groups >= 48 && depth >= 32 &&
      shape.x.output >= 96 && depth * shape.x.output <= kMaxPatchElements) {
    return ConvolutionMethod::sequences;
  }
  // Short or narrow ones go as channels-last images, so that all samples share a matmul.
  if (groups == 1 && has_bf16(multipliers_for(type)) && patches_fit(shape, true)) {
    return ConvolutionMethod::patches;
  }
  return std::nullopt;
}

}  // namespace stoker::ops
