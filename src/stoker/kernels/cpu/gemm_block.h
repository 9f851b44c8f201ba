#pragma once

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/cpu/work_stealing.h"
#include "stoker/kernels/gemm.h"

namespace stoker::kernels::inline STOKER_ISA {

/// One thread's part of a matmul. `c` and the bias start at its first column.
struct GemmBlock {
  const Tile* tile = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Operand a, b;
  Selection a_rows, depths;
  MutableArray c;
  int64_t c_stride = 0;
  Selection c_rows;
  float alpha = 1;
  const float* bias = nullptr;
  bool accumulate = false;
  float* a_sums = nullptr;  ///< To add to, from the block's first row on. May be null.
  float* b_sums = nullptr;  ///< The same from its first column.
};

/// The most rows that a block should have if `c` is not fp32: its sums wait in the thread's
/// workspace, so that a taller block has narrower stages.
inline constexpr int64_t kMaxRoundedRows = 1056;

/// All of the block, but for what other threads take through `stealing`.
void multiply(const GemmBlock& block, WorkStealing& stealing);

/// What was stolen.
void multiply(GemmBlock block, WorkStealing::Stolen stolen);

/// Does a matmul whose result has only a few rows or columns. False, with nothing done, for others.
bool multiply_if_thin(const Gemm& job);

}  // namespace stoker::kernels::inline STOKER_ISA
