#include <algorithm>
#include <array>
#include <utility>

#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/cpu/tile.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

template <int Vectors, class Element>
void copy_rows(MatrixOf<const Element> from, int64_t rows, int64_t columns, float* to,
               int64_t to_stride) {
  const int64_t last_count = columns - (Vectors - 1) * kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    const Element* source = from.data + row * from.row_stride;
    std::array<Vec, Vectors> values;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      values[v] = load(source + v * kLanes, v + 1 < Vectors ? kLanes : last_count);
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) store(to + row * to_stride + v * kLanes, values[v]);
  }
}

template <class Element>
void pack_from(MatrixOf<const Element> from, int64_t rows, int64_t columns, float* to,
               int64_t to_stride) {
  static constexpr auto kCopiers = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{&copy_rows<Index + 1, Element>...};
  }(std::make_integer_sequence<int, kTileVectors>{});

  if (from.column_stride != 1) {
    return transpose<true>(from.data, from.column_stride, columns, rows, to, to_stride);
  }
  for (int64_t left = 0; left < columns; left += kTileColumns) {
    const int64_t width = std::min(kTileColumns, columns - left);
    kCopiers[(width - 1) / kLanes](from.from(0, left), rows, width, to + left, to_stride);
  }
}

}  // namespace

void pack(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  pack_from(from, rows, columns, to, to_stride);
}

void pack(const Operand& from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  with_any_element(from.values.format, [&]<class Element> {
    pack_from(from.as<Element>(), rows, columns, to, to_stride);
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
