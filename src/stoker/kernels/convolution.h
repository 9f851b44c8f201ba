#pragma once

// Convolutions of channels-last images, and of contiguous sequences. Unless a job says otherwise,
// weights are contiguous: output channels x input channels x kernel height x kernel width. Images
// are f32, bf16 or f16, and weights may be in any format. Sums are fp32, and a result is rounded
// once.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "stoker/kernels/channelwise.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// Output position o reads the inputs o * stride - padding + tap * dilation, for tap below kernel.
struct Axis {
  int64_t input = 0;
  int64_t output = 0;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
};

struct ConvolutionShape {
  int64_t samples = 0;
  int64_t input_channels = 0;
  int64_t output_channels = 0;
  Axis y, x;

  int64_t taps() const { return y.kernel * x.kernel; }
  int64_t depth() const { return taps() * input_channels; }  ///< Of a patch.
  int64_t output_pixels() const { return samples * y.output * x.output; }

  ChannelShape inputs() const {
    return ChannelShape::of_images(samples * y.input * x.input, x.input, input_channels);
  }
  ChannelShape outputs() const {
    return ChannelShape::of_images(output_pixels(), x.output, output_channels);
  }

  bool is_pointwise() const {
    return taps() == 1 && y.stride * x.stride == 1 && y.padding + x.padding == 0;
  }
};

/// Makes each result that is not null.
struct Convolution {
  ConvolutionShape shape;
  Array input;
  Array weight;
  const float* bias = nullptr;  ///< For the output; may be null.
  Array output_gradient;
  MutableArray output;
  MutableArray input_gradient;
  float* weight_gradient = nullptr;
};

/// 3 x 3 with stride and dilation 1 and padding up to 2, in a quarter of the multiplications.
/// As in a direct convolution, a sum of products that are all zero is exactly zero.
struct Winograd : Convolution {
  /// Cleared if the result must be computed another way: because part of it is not finite, which
  /// the method spreads over whole tiles, or because the weights call for exact sums.
  bool* usable = nullptr;

  template <Isa>
  void run() const;
};

/// Fuses the BatchNorms on either side, with the same bits. Each is optional. The first two are
/// prologues that compute an operand, and the others epilogues that sum a result while it is in
/// cache.
struct ConvolutionWithNorms : Convolution {
  const Normalisation* input_norm = nullptr;     ///< In place of `input`.
  const ChannelGradient* output_norm = nullptr;  ///< In place of `output_gradient`.
  const ChannelMoments* output_moments = nullptr;
  const ChannelGradientSums* input_sums = nullptr;
};

/// One filter for each channel.
struct Depthwise : ConvolutionWithNorms {
  static constexpr int64_t kMaxKeptFloats = int64_t{128} * 1024;

  /// How many rows of an operand that is computed or widened are kept at a time.
  static int64_t rows_kept(const ConvolutionShape& shape) {
    return static_cast<int64_t>(
        std::bit_ceil<uint64_t>((shape.y.kernel - 1) * shape.y.dilation + 2));
  }

  /// Whether there is room for those, as 16-bit images need.
  static bool keeps_rows(const ConvolutionShape& shape) {
    return rows_kept(shape) * std::max(shape.x.input, shape.x.output) * shape.input_channels <=
           kMaxKeptFloats;
  }

  static bool fuses_norms(const ConvolutionShape& shape) {
    return shape.inputs().line == shape.x.input && shape.outputs().line == shape.x.output &&
           keeps_rows(shape);
  }

  template <Isa>
  void run() const;
};

/// An implicit GEMM, for filters that stay in a core's cache, while the pixels go by once. A
/// pixel's patch is never stored, and both gradients share one reading of the output's. The weight
/// and its gradient are channels-last.
struct Streamed : ConvolutionWithNorms {
  static constexpr int64_t kMaxDepth = 2048;                     ///< And the most filters.
  static constexpr int64_t kMaxRowFloats = int64_t{128} * 1024;  ///< Of the patches of a row.

  /// Other layers can take `output_moments`, and `output_norm` for their weight's gradient alone.
  static bool fuses_norms(const ConvolutionShape& shape) { return shape.is_pointwise(); }

  template <Isa>
  void run() const;
};

/// im2col: writes a row of taps x input channels for each of some output pixels, which makes a
/// convolution a matmul.
struct GatherPatches {
  ConvolutionShape shape;
  int64_t first_pixel = 0;
  int64_t pixels = 0;
  Array images;
  MutableArray patches;  ///< In the same format.

  template <Isa>
  void run() const;
};

/// col2im, the transpose of that, for all pixels: each input pixel becomes the sum of its places in
/// the patches.
struct SumPatches {
  ConvolutionShape shape;
  const float* patches = nullptr;
  MutableArray images;

  template <Isa>
  void run() const;
};

/// im2col of a contiguous sequence, channels x length. The patches have a row for each channel and
/// tap, and a column for each output, so that a matmul takes torch's weights and gives its layout.
struct GatherSequence {
  Axis axis;
  int64_t channels = 0;
  Array sequence;
  MutableArray patches;  ///< In the same format.

  template <Isa>
  void run() const;
};

/// col2im, the transpose of that: each input becomes the sum of its places in the patches.
struct SumSequence {
  Axis axis;
  int64_t channels = 0;
  const float* patches = nullptr;
  MutableArray sequence;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
