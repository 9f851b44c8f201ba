#pragma once

#include "stoker/kernels/format.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

inline constexpr float kSmallestFp8Top = 1e-30F;  ///< Keeps a scale finite.

/// What takes a magnitude of `top` to the largest that an 8-bit format has.
constexpr float fp8_scale(Format format, float top) {
  return (format == Format::e4m3 ? 448.0F : 57344.0F) /
         (top > kSmallestFp8Top ? top : kSmallestFp8Top);
}

/// Scales `input` so that its largest magnitude is the largest of the output's 8-bit format, and
/// rounds. The codes times `*unit` stand for the input. If that is not finite, `*unit` is NaN.
struct QuantiseToFp8 {
  int64_t size = 0;
  Array input;
  MutableArray output;
  float* unit = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
