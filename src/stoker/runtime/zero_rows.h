#pragma once

// Matmuls that do no work on rows of zeros. In a backward pass, the gradient has such a row for
// each position that is padding or that nothing read.
//
// The results are those of the whole matmul, NaN included: one zero row is computed for all.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "stoker/kernels/gemm.h"

namespace stoker::runtime {

/// Runs a job that selects nothing itself, on the fastest tile.
void run_without_zero_rows(Isa isa, kernels::Gemm job);

/// a b, by torch's matmul on a copy of the rows that count. Takes plain CPU matrices of one type.
at::Tensor torch_mm_without_zero_rows(Isa isa, const at::Tensor& a, const at::Tensor& b);

/// `multiply(rows)` in the same way, for any `multiply` that takes each row by itself.
at::Tensor map_without_zero_rows(Isa isa, const at::Tensor& rows,
                                 c10::function_ref<at::Tensor(const at::Tensor&)> multiply);

}  // namespace stoker::runtime
