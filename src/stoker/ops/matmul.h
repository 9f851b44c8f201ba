#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/hardware/cpu.h"

namespace stoker::ops {

/// The build that matrix products use, or nothing if they are left to torch's BLAS.
std::optional<Isa> product_isa();

/// The same for operands of 16 or 8 bits, on which torch is far slower than any build.
std::optional<Isa> narrow_product_isa();

/// c = alpha a b + bias, or with `accumulate`, c += alpha a b. Takes plain, non-empty matrices or
/// batches of them, and a contiguous `c`. Autograd sees nothing of it.
///
/// The bias is fp32, as is a `c` that accumulates. With a 16-bit `a`, an fp32 `b` is read as if it
/// had been cast to the same type.
void multiply_into(Isa isa, const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                   float alpha = 1, const at::Tensor& bias = {}, bool accumulate = false);

}  // namespace stoker::ops
