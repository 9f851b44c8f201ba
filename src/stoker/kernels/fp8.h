#pragma once

#include "stoker/kernels/format.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

inline constexpr float kMinFp8Amax = 1e-30F;  ///< Keeps a scale finite.

/// What takes a magnitude of `amax` to the largest that an 8-bit format has.
constexpr float fp8_scale(Format format, float amax) {
  return (format == Format::e4m3 ? 448.0F : 57344.0F) / (amax > kMinFp8Amax ? amax : kMinFp8Amax);
}

/// Scales `input` so that its largest magnitude is the largest of the output's 8-bit format, and
/// rounds. The codes times `*inverse_scale` stand for the input. If that is not finite,
/// `*inverse_scale` is NaN.
struct QuantiseToFp8 {
  int64_t size = 0;
  Array input;
  MutableArray output;
  float* inverse_scale = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
