#include <algorithm>
#include <array>
#include <utility>

#include "stoker/kernels/cpu/dequantize.h"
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

/// `Pointer` is a pointer to elements of any format, or a DequantizingPointer.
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

/// Scatters a row to panels of whole vectors, which lie `stride` apart.
template <class Pointer>
void scatter_vectors(Pointer row, int64_t columns, int64_t width, float* to, int64_t stride) {
  int64_t left = 0;
  for (; width == kTileColumns && left + width <= columns; left += width, to += stride) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTileColumns; i += kLanes) store(to + i, load(row + left + i, kLanes));
  }
  for_each_vector(left, columns,
                  [&](int64_t i, int64_t count) { store(to + i - left, load(row + i, count)); });
}

template <class Pointer>
void scatter_rows(Pointer start, const Runs from, Interval rows, const Panels to) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    scatter_vectors(start + from.offset(row), from.length, to.width, to.words + row * to.width,
                    to.panel_stride);
  }
}

/// Copies rows into bands, which take `kTileRows` columns each.
template <class Pointer>
void interleave(Pointer start, const Runs from, Interval rows, float* to) {
  for (int64_t left = 0; left < from.length; left += kTileRows, to += from.count * kInterleave) {
    const int64_t count = std::min(kInterleave, from.length - left);
    const auto copy_rows = [&](const auto& copy) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        copy(start + from.offset(row) + left, to + row * kInterleave);
      }
    };
    if constexpr (std::is_same_v<Pointer, const float*>) {
      if (count == kInterleave) {
        copy_rows([](const float* values, float* at) {
          std::memcpy(at, values, kInterleave * sizeof(float));
        });
        continue;
      }
    }
    copy_rows([&](Pointer values, float* at) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec part = load(values + i, std::min(kLanes, count - i));
        std::memcpy(at + i, &part, std::min(kLanes, kInterleave) * sizeof(float));
      }
    });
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

void pack_floats(const Runs& from, Interval rows, Interval columns, const Panels& to) {
  if (from.is_along_depth != to.is_along_depth) {
    for (int64_t top = rows.begin; top < rows.end; top += kLanes) {
      pack(from.matrix.from(from.taken[top], columns.begin).transposed(), columns.size(),
           std::min(kLanes, rows.end - top), to.at(columns.begin, top), to.width);
    }
    return;
  }
  with_reader(from.matrix, [&](auto start) {
    if (to.width == kTileRows) return interleave(start, from, rows, to.words);
    scatter_rows(start, from, rows, to);
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
