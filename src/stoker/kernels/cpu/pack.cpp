#include <algorithm>
#include <array>
#include <utility>

#include "stoker/kernels/cpu/block_cursor.h"
#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/shuffle.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

template <int Vectors, class Pointer>
void copy_rows(Pointer from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
               int64_t to_stride) {
  const int64_t last_count = columns - (Vectors - 1) * kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    const Pointer source = from + row * from_stride;
    std::array<Vec, Vectors> values;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      values[v] = load(source + v * kLanes, v + 1 < Vectors ? kLanes : last_count);
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(to + row * to_stride + v * kLanes, values[v]);
  }
}

/// `Pointer` is a pointer to elements of any format, or a BlockCursor.
template <class Pointer>
void pack_from(Pointer from, int64_t row_stride, int64_t column_stride, int64_t rows,
               int64_t columns, float* to, int64_t to_stride) {
  static constexpr auto kCopiers = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{&copy_rows<Index + 1, Pointer>...};
  }(std::make_integer_sequence<int, kTileVectors>{});

  if (column_stride != 1) return transpose<true>(from, column_stride, columns, rows, to, to_stride);
  for (int64_t left = 0; left < columns; left += kTileColumns) {
    const int64_t width = std::min(kTileColumns, columns - left);
    kCopiers[(width - 1) / kLanes](from + left, row_stride, rows, width, to + left, to_stride);
  }
}

}  // namespace

void pack(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  pack_from(from.data, from.row_stride, from.column_stride, rows, columns, to, to_stride);
}

void pack(const Operand& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  with_reader(from, [&](auto start) {
    pack_from(start, from.row_stride, from.column_stride, rows, columns, to, to_stride);
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
