#pragma once

// The kernels on channels-last memory that BatchNorm, GroupNorm and squeeze-and-excite are made of.
// A tensor is `samples` x `rows` x `channels`, and a per-channel array is `samples` x `channels`.
// The tensors of a job are f32, bf16 or f16 alike.

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

struct ChannelShape {
  /// A batch of images as one sample.
  static ChannelShape of_images(int64_t pixels, int64_t width, int64_t channels) {
    constexpr int64_t kLongestLine = 1024;
    return {1, pixels, channels, width <= kLongestLine ? width : 1};
  }

  bool operator==(const ChannelShape&) const = default;

  int64_t samples = 0;
  int64_t rows = 0;
  int64_t channels = 0;
  int64_t line = 1;  ///< A task takes a multiple of so many rows.
};

/// The activation f after a norm. Fusing it changes no bit.
struct Nonlinearity {
  enum class Kind : std::uint8_t { none, relu, hardtanh, leaky_relu, hardswish, silu };

  Kind kind = Kind::none;
  float low = 0;    ///< Of hardtanh.
  float high = 0;   ///< Of hardtanh.
  float slope = 0;  ///< Of leaky_relu.
};

/// y = (x - centre) scale + shift. Kernels compute y from x, so that it need never be stored.
struct Normalisation {
  ChannelShape shape;
  Array input;
  const float* centres = nullptr;
  const float* scales = nullptr;
  const float* shifts = nullptr;
  Nonlinearity activation;
};

/// The mean of x, and the sum of (x - mean)^2.
struct ChannelMoments {
  ChannelShape shape;
  Array input;
  double* means = nullptr;
  double* squares = nullptr;

  template <Isa>
  void run() const;
};

/// output = f(y).
struct ChannelAffine {
  Normalisation norm;
  MutableArray output;

  template <Isa>
  void run() const;
};

/// With g = gradient f'(y): the sum of g, and the sum of g (x - centre).
struct ChannelGradientSums {
  Normalisation norm;
  Array gradient;
  double* sums = nullptr;
  double* products = nullptr;

  template <Isa>
  void run() const;
};

/// output = g gradient_scale + (x - centre) input_scale + offset, or without those arrays, g.
struct ChannelGradient {
  Normalisation norm;
  Array gradient;
  MutableArray output;
  const float* gradient_scales = nullptr;
  const float* input_scales = nullptr;
  const float* offsets = nullptr;

  template <Isa>
  void run() const;
};

/// The sum of x, or of x factor. Each product is rounded as if it had been stored.
struct ChannelTotals {
  ChannelShape shape;
  Array input;
  Array factor;  ///< A tensor; may be null.
  double* totals = nullptr;

  template <Isa>
  void run() const;
};

/// output = x gate + offset, with the product rounded in the same way.
struct ChannelGate {
  ChannelShape shape;
  Array input;
  Array gates;
  Array offsets;  ///< May be null.
  MutableArray output;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
