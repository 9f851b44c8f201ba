#pragma once

#include <ATen/core/Tensor.h>

namespace stoker::ops {

/// A tensor that stands for `values` times `unit`.
struct Scaled {
  at::Tensor values;
  float unit = 1;
};

/// Scales a plain f32, bf16 or f16 tensor so that its largest magnitude is that of the 8-bit
/// `type`, and rounds it. If an element is not finite, the unit is NaN.
Scaled quantise_to_fp8(const at::Tensor& tensor, at::ScalarType type);

}  // namespace stoker::ops
