#pragma once

// The two forms of work that a tile takes. Operands are packed, and depths count their words.

#include <c10/util/FunctionRef.h>

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels::inline STOKER_ISA {

/// c = alpha a b + addend, on operands that are in cache.
struct TileMatmul {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;                  ///< Any strides, but AMX needs contiguous rows.
  const float* b = nullptr;  ///< Rows are contiguous and readable up to a whole vector.
  int64_t b_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  float alpha = 1;
  const float* addend = nullptr;  ///< Null for none. May be `c`, or a bias with a stride of 0.
  int64_t addend_stride = 0;

  /// Makes it c += alpha a b.
  TileMatmul& accumulate() {
    addend = c;
    addend_stride = c_stride;
    return *this;
  }

  TileMatmul rows_from(int64_t row, int64_t count) const {
    TileMatmul part = *this;
    part.rows = count;
    part.a.data = a.at(row, 0);
    part.c += row * c_stride;
    if (addend) part.addend += row * addend_stride;
    return part;
  }
};

template <class Element>
struct RowsOf {
  Element* data = nullptr;
  int64_t stride = 0;
  Selection taken;

  Element* operator[](int64_t row) const { return data + taken[row] * stride; }
};

/// One tile's height of c = alpha a b + addend in a large matmul, where the rows may lie anywhere.
struct Band {
  int64_t rows = 0;
  int64_t depth = 0;
  RowsOf<const float> a;        ///< A list needs a tile that takes floats.
  bool is_interleaved = false;  ///< Whether a is stored as depth x `kInterleave` instead.
  const float* b = nullptr;     ///< In panels of one tile's width.
  RowsOf<float> c;
  float alpha = 1;
  RowsOf<const float> addend;  ///< As a TileMatmul's.

  /// If it is not null, the result goes here in 16 bits, and `c` is only scratch.
  RowsOf<uint16_t> rounded;
  Format rounded_format = Format::bf16;

  /// Writes the tile of a b that starts at column `left`, by fp32 multiply-adds on the operands as
  /// they were before packing. A tile that splits them hands over to this what it cannot do.
  c10::function_ref<void(int64_t left, float* tile)> in_fp32;
};

}  // namespace stoker::kernels::inline STOKER_ISA
