#pragma once

// What kernels/low_precision_state.h describes, by torch's ops on any device.

#include <ATen/core/Tensor.h>

namespace stoker::optim {

inline bool is_packed(const at::Tensor& state) {
  return state.defined() && state.scalar_type() == at::kByte;
}

/// Packs fp32 values in the order of their indices, whatever their layout.
at::Tensor pack(const at::Tensor& values, bool is_signed, uint32_t key);
at::Tensor unpack(const at::Tensor& packed, bool is_signed, at::IntArrayRef shape);

/// Copies `values` into `target`, rounding at random if that is 16-bit.
void store_rounded(const at::Tensor& target, const at::Tensor& values, uint32_t key);

}  // namespace stoker::optim
