#pragma once

// Tensors as the kernels take them.

#include "stoker/core/tensors.h"
#include "stoker/kernels/job.h"

namespace stoker::runtime {

inline kernels::Format format_of(at::ScalarType type) {
  switch (type) {
    case at::kBFloat16: return kernels::Format::bf16;
    case at::kHalf: return kernels::Format::f16;
    case at::kFloat8_e4m3fn: return kernels::Format::e4m3;
    case at::kFloat8_e5m2: return kernels::Format::e5m2;
    default: TORCH_INTERNAL_ASSERT(type == at::kFloat); return kernels::Format::f32;
  }
}

/// Null for an undefined tensor.
inline kernels::Array array_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.const_data_ptr(), format_of(tensor.scalar_type())};
}

inline kernels::MutableArray mutable_array_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.mutable_data_ptr(), format_of(tensor.scalar_type())};
}

}  // namespace stoker::runtime
