#pragma once

#include "stoker/kernels/job.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels {

/// A batched matmul: c = alpha a b + bias, or with `accumulate`, c += alpha a b.
///
/// `rows`, `columns` and `depth` are BLAS's M, N and K. `a` and `b` each have a stride of 1 in one
/// direction; `c` is contiguous. No size is zero. `b` may be quantised blocks, if the batch is 1.
/// Sums are fp32. `c` may be bf16 or f16, unless it accumulates, and is then rounded once.
struct Gemm {
  /// A `c` with a side no longer than this is made without packing its large operand.
  static constexpr int64_t kMaxThin = 16;

  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Operand a;
  Operand b;
  int64_t a_batch_stride = 0;
  int64_t b_batch_stride = 0;
  MutableArray c;
  float alpha = 1;
  const float* bias = nullptr;  ///< One value per column, or null.
  bool accumulate = false;

  /// The `rows` rows of `a` and `c` to work on. A list needs an `a` with contiguous rows.
  Selection taken_rows;
  int64_t skipped_rows = 0;  ///< The tile is chosen as if they were there, to give the same bits.
  /// The `depth` terms to sum. A list needs contiguous columns in `a`, and contiguous rows in `b`.
  Selection taken_depths;

  /// If not null, gets the sums over the depth of `a`, one for each row, or of `b`, one for each
  /// column. That operand must be as a list of depths needs it, and the batch 1.
  float* sums = nullptr;
  bool sums_are_of_a = true;

  /// The features that may multiply. With those for bf16, quantised values that meet a bf16 `a` are
  /// rounded to it, and subnormal bf16 numbers may count as zero.
  Isa features = Isa::portable;

  template <Isa>
  void run() const;
};

/// Finds the rows that add nothing to a matmul. Alone, those of `first` that are all zero. With a
/// `second`, those that are zero in one matrix and finite in the other, since 0 x infinity is NaN.
struct FindZeroRows {
  struct Rows {
    Array values;  ///< Each row is contiguous.
    int64_t stride = 0;
    int64_t columns = 0;
  };

  int64_t rows = 0;
  Rows first, second;
  bool needs_first_zero = false;  ///< Whether zeros in `second` alone do not count.
  uint8_t* is_zero = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
