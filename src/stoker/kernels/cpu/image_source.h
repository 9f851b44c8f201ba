#pragma once

// Convolutions multiply fp32 pixels. Any others pass through a task's scratch, a few at a time.

#include <array>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/tap_table.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Converts some channels of pixels that lie `stride` apart on both sides.
template <class From, class To>
void convert_pixels(const From* from, int64_t pixels, Range channels, int64_t stride, To* to) {
  if (channels.count == stride) return convert(from, pixels * stride, to);
  for (int64_t at = channels.first; at < pixels * stride; at += stride) {
    convert(from + at, channels.count, to + at);
  }
}

/// An operand of a convolution: images that are stored, or that a fused norm computes.
class ImageSource {
 public:
  static ImageSource input_of(const ConvolutionWithNorms& job) {
    return {job.input, job.input_norm, nullptr, job.shape.input_channels};
  }

  static ImageSource gradient_of(const ConvolutionWithNorms& job) {
    return {job.output_gradient, nullptr, job.output_norm, job.shape.output_channels};
  }

  bool is_read_in_place() const { return !norm_ && !gradient_ && stored_.format == Format::f32; }

  /// The arrays that a pixel comes from, at that pixel. The second may be null.
  std::array<Array, 2> memory(int64_t pixel) const {
    const int64_t at = pixel * stride_;
    if (!gradient_) return {(norm_ ? norm_->input : stored_).from(at), Array()};
    return {gradient_->gradient.from(at), gradient_->norm.input.from(at)};
  }

  /// Widens some channels of some pixels, or computes them and rounds them as if they had been
  /// stored. `to` is the first pixel's first channel of all.
  void make(Range pixels, Range channels, float* to) const;

  /// Where they are stored, or else in `scratch`.
  const float* pixels(Range pixels, float* scratch) const {
    if (is_read_in_place()) return stored_.as<float>() + pixels.first * stride_;
    make(pixels, {0, stride_}, scratch);
    return scratch;
  }

 private:
  ImageSource(Array stored, const Normalisation* norm, const ChannelGradient* gradient,
              int64_t stride)
      : stored_(stored), norm_(norm), gradient_(gradient), stride_(stride) {}

  Array stored_;
  const Normalisation* norm_;
  const ChannelGradient* gradient_;
  int64_t stride_;
};

/// A result of a convolution.
struct ImageTarget {
  /// `make(to)` writes some channels of some pixels in fp32, where `to` is the first pixel's first
  /// channel of all. That is in `scratch` if they must then be rounded.
  void write(Range pixels, Range channels, float* scratch, const auto& make) const {
    const MutableArray to = memory(pixels.first);
    make(to.format == Format::f32 ? to.as<float>() : scratch);
    if (to.format == Format::bf16) {
      convert_pixels(scratch, pixels.count, channels, stride, to.as<Bf16>());
    } else if (to.format == Format::f16) {
      convert_pixels(scratch, pixels.count, channels, stride, to.as<F16>());
    }
  }

  MutableArray memory(int64_t pixel) const { return images.from(pixel * stride); }

  MutableArray images;
  int64_t stride;  ///< Between pixels.
};

/// im2col: writes the patches of some output pixels, in fp32 and `stride` apart, on this thread.
void gather_patches(const ConvolutionShape& shape, Array images, Range pixels, float* patches,
                    int64_t stride);

}  // namespace stoker::kernels::inline STOKER_ISA
