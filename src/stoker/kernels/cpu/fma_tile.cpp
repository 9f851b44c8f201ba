#include "stoker/kernels/cpu/fma_tile.h"

#include <algorithm>
#include <array>
#include <utility>

namespace stoker::kernels::inline STOKER_ISA {
namespace {

template <int Rows, int Vectors>
void tile(const Product& product) {
  float* const c = product.c;
  const int64_t c_stride = product.c_stride;
  Vec sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[row][v] = Vec{};
      __builtin_prefetch(c + row * c_stride + v * kLanes, 1);
    }
  }

  const float* a = product.a.data;
  const float* b = product.b;
  const int64_t a_row_stride = product.a.row_stride;
  const int64_t a_step = product.a.column_stride;
  const int64_t b_step = product.b_stride;
#pragma GCC unroll 2
  for (int64_t left = product.depth; left > 0; --left, a += a_step, b += b_step) {
    Vec b_row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const float factor = a[row * a_row_stride];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[row][v] += factor * b_row[v];
    }
  }

  const float alpha = product.alpha;
  const float* const addend = product.addend;
  const int64_t addend_stride = product.addend_stride;
  const int64_t last_count = product.columns - (Vectors - 1) * kLanes;
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const int64_t count = v + 1 < Vectors ? kLanes : last_count;
      const Vec base = addend ? load(addend + row * addend_stride + v * kLanes, count) : Vec{};
      store(c + row * c_stride + v * kLanes, scale_and_add(alpha, sums[row][v], base), count);
    }
  }
}

constexpr auto kTiles = []<int... Index>(std::integer_sequence<int, Index...>) {
  return std::array{&tile<Index / kTileVectors + 1, Index % kTileVectors + 1>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>{});

}  // namespace

void multiply_tile(const Product& product) {
  kTiles[(product.rows - 1) * kTileVectors + (product.columns - 1) / kLanes](product);
}

void multiply(const Product& product) {
  Product part = product;
  for (int64_t column = 0; column < product.columns; column += kTileColumns) {
    part.columns = std::min(kTileColumns, product.columns - column);
    part.b = product.b + column;
    for (int64_t row = 0; row < product.rows; row += part.rows) {
      part.rows = tile_height(product.rows - row);
      part.a.data = product.a.at(row, 0);
      part.c = product.c + row * product.c_stride + column;
      if (product.addend) part.addend = product.addend + row * product.addend_stride + column;
      multiply_tile(part);
    }
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
