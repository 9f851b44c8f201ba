#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "stoker/hardware/cpu.h"

namespace stoker::ops {

/// The build that matmuls use, or nothing if they are left to torch's BLAS.
std::optional<Isa> matmul_isa();

/// The same for operands of 16 or 8 bits, on which torch is far slower than any build.
std::optional<Isa> low_precision_matmul_isa();

/// c = alpha a b + bias, or with `accumulate`, c += alpha a b. Takes plain, non-empty matrices or
/// batches of them, and a contiguous `c`. Autograd sees nothing of it.
struct Matmul {
  at::Tensor c, a, b;
  at::ScalarType type = at::kFloat;  ///< If it has 16 bits, fp32 operands are read as cast to it.
  float alpha = 1;
  at::Tensor bias;  ///< fp32, as is a `c` that accumulates.
  bool accumulate = false;

  /// If defined, gets in fp32 the sums over the depth of `a`, whose transpose is then contiguous,
  /// or of a contiguous `b`.
  at::Tensor sums;
  bool sums_are_of_a = true;

  void run(Isa isa) const;
};

/// A Matmul in the type of `a`.
void matmul_into(Isa isa, const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                 float alpha = 1, const at::Tensor& bias = {}, bool accumulate = false);

}  // namespace stoker::ops
