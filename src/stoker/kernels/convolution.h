#pragma once

// Two-dimensional convolutions of channels-last images. Weights are contiguous as torch has them:
// output channels x input channels x kernel height x kernel width.

#include <cstdint>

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
};

/// A pass makes one of a convolution's three tensors from the other two.
enum class Pass : std::uint8_t { output, input_gradient, weight_gradient };

struct ConvolutionPass {
  Pass pass = Pass::output;
  ConvolutionShape shape;
  const float* input = nullptr;
  const float* weight = nullptr;
  const float* bias = nullptr;  ///< For the output; may be null.
  const float* output_gradient = nullptr;
  float* result = nullptr;
};

/// 3 x 3 with stride and dilation 1 and padding up to 2, in a quarter of the multiplications.
/// As in a direct convolution, a sum of products that are all zero is exactly zero.
struct Winograd : ConvolutionPass {
  /// Cleared if the result must be computed another way: because part of it is not finite, which
  /// the method spreads over whole tiles, or because the weights call for exact sums.
  bool* usable = nullptr;

  template <Isa>
  void run() const;
};

/// One filter for each channel.
struct Depthwise : ConvolutionPass {
  template <Isa>
  void run() const;
};

/// Writes a row of taps x input channels for each output pixel, which makes a convolution a matrix
/// product.
struct GatherPatches {
  ConvolutionShape shape;
  const float* images = nullptr;
  float* patches = nullptr;

  template <Isa>
  void run() const;
};

/// The transpose of that: each input pixel becomes the sum of its places in the patches.
struct SumPatches {
  ConvolutionShape shape;
  const float* patches = nullptr;
  float* images = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
