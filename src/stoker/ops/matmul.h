#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/hardware/cpu.h"

namespace stoker::ops {

/// The build that matrix products use, or nothing if they are left to torch's BLAS.
std::optional<Isa> product_isa();

/// c = alpha a b + bias, or with `accumulate`, c += alpha a b. Takes plain, non-empty fp32 matrices
/// or batches of them, and a contiguous `c`. Autograd sees nothing of it.
void multiply_into(Isa isa, const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                   float alpha = 1, const at::Tensor& bias = {}, bool accumulate = false);

}  // namespace stoker::ops
