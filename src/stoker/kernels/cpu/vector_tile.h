#pragma once

// Tiles whose sums are vector registers. `Instructions::multiply_add(sums, a, b)` takes one word of
// a for all lanes, and a vector of b's.

#include <array>
#include <utility>

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/formats.h"

namespace stoker::kernels::inline STOKER_ISA {

/// In words.
inline constexpr int64_t kMaxVectorDepth = kIsa == Isa::avx512 ? 384 : 256;

template <class Instructions, int Rows, int Vectors>
class VectorSums {
 public:
  /// `c(row)` is where a row is bound for.
  [[gnu::always_inline]] explicit VectorSums(const auto& c) {
    for_each([&](int row, int v) __attribute__((always_inline)) {
      sums_[row][v] = Vec{};
      __builtin_prefetch(c(row) + v * kLanes, 1);
    });
  }

  /// One step in depth, at which `a(row)` is a row's word.
  [[gnu::always_inline]] void add(const auto& a, const float* b) {
    Vec b_row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kLanes);
    for_each([&](int row, int v) __attribute__((always_inline)) {
      sums_[row][v] = Instructions::multiply_add(sums_[row][v], a(row), b_row[v]);
    });
  }

  [[gnu::always_inline]] void finish(int64_t columns, float alpha, const auto& c, bool adds,
                                     const auto& addend) const {
    const int64_t last_count = std::min(kLanes, columns - (Vectors - 1) * kLanes);
    const auto write = [&](const auto& base) __attribute__((always_inline)) {
      for_each([&](int row, int v) __attribute__((always_inline)) {
        const int64_t count = v + 1 < Vectors ? kLanes : last_count;
        store(c(row) + v * kLanes, scale_and_add(alpha, sums_[row][v], base(row, v, count)), count);
      });
    };
    if (!adds) return write([](auto... /*place*/) { return Vec{}; });
    write([&](int row, int v, int64_t count) { return load(addend(row) + v * kLanes, count); });
  }

 private:
  [[gnu::always_inline]] static void for_each(const auto& work) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) work(row, v);
    }
  }

  Vec sums_[Rows][Vectors];
};

/// `make<Rows, Vectors>()` for each size of tile, in the order of `size_number`.
constexpr auto for_each_size(const auto& make) {
  return [&]<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{
        make.template operator()<Index / kTileVectors + 1, Index % kTileVectors + 1>()...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
}

constexpr int64_t size_number(int64_t rows, int64_t columns) {
  return (rows - 1) * kTileVectors + (columns - 1) / kLanes;
}

template <class Instructions, int Rows, int Vectors>
void matmul_tile(const TileMatmul& matmul) {
  const auto c = [c = matmul.c, stride = matmul.c_stride](int row) { return c + row * stride; };
  VectorSums<Instructions, Rows, Vectors> sums(c);
  const float* a = matmul.a.data;
  const float* b = matmul.b;
  const int64_t a_row_stride = matmul.a.row_stride;
  const int64_t a_step = matmul.a.column_stride;
  const int64_t b_step = matmul.b_stride;
#pragma GCC unroll 2
  for (int64_t left = matmul.depth; left > 0; --left, a += a_step, b += b_step) {
    sums.add([&](int row) { return a[row * a_row_stride]; }, b);
  }
  sums.finish(matmul.columns, matmul.alpha, c, matmul.addend != nullptr,
              [addend = matmul.addend, stride = matmul.addend_stride](int row) {
                return addend + row * stride;
              });
}

/// The matmul is no larger than one tile.
template <class Instructions>
void multiply_one_tile(const TileMatmul& matmul) {
  static constexpr auto kTiles = for_each_size(
      []<int Rows, int Vectors> { return &matmul_tile<Instructions, Rows, Vectors>; });
  kTiles[size_number(matmul.rows, matmul.columns)](matmul);
}

template <class Instructions>
void multiply_by_vectors(const TileMatmul& matmul) {
  TileMatmul part = matmul;
  for (int64_t column = 0; column < matmul.columns; column += kTileColumns) {
    part.columns = std::min(kTileColumns, matmul.columns - column);
    part.b = matmul.b + column;
    for (int64_t row = 0; row < matmul.rows; row += part.rows) {
      part.rows = tile_height(matmul.rows - row);
      part.a.data = matmul.a.at(row, 0);
      part.c = matmul.c + row * matmul.c_stride + column;
      if (matmul.addend) part.addend = matmul.addend + row * matmul.addend_stride + column;
      multiply_one_tile<Instructions>(part);
    }
  }
}

/// The columns are whole panels, or else one of `Vectors` vectors.
template <class Instructions, bool Interleaved, int Rows, int Vectors>
void band_tiles(const Band& band, Interval columns, PrefetchQueue& ahead) {
  constexpr int64_t kStepsPerFetch = 4;
  const float* a[Rows];
  float* c[Rows];
  const float* addend[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    a[row] = Interleaved ? band.a.data + row : band.a[row];
    c[row] = band.c[row];
    addend[row] = band.addend[row];
  }
  const int64_t depth = band.depth;
  // The lines are spread evenly over the rounds, by a position with 16 binary places.
  const int64_t rounds = depth / kStepsPerFetch * divide_up(columns.size(), kTileColumns);
  ahead.fetch_down_to(rounds);
  const int64_t pace = ahead.size() == 0 ? 0 : (ahead.size() << 16) / rounds;
  int64_t position = 0;

  for (int64_t left = columns.begin; left < columns.end; left += kTileColumns) {
    const float* const b = band.b + left * depth;
    const auto c_at = [&](int row) { return c[row] + left; };
    VectorSums<Instructions, Rows, Vectors> sums(c_at);
    const auto step = [&](int64_t k) __attribute__((always_inline)) {
      sums.add([&](int row) { return a[row][Interleaved ? k * kInterleave : k]; },
               b + k * kTileColumns);
    };
    int64_t k = 0;
    for (; k + kStepsPerFetch <= depth; k += kStepsPerFetch, position += pace) {
      ahead.fetch_number(position >> 16);
#pragma GCC unroll 4
      for (int i = 0; i < kStepsPerFetch; ++i) step(k + i);
    }
    for (; k < depth; ++k) step(k);
    sums.finish(columns.end - left, band.alpha, c_at, band.addend.data != nullptr,
                [&](int row) { return addend[row] + left; });
  }
  ahead.clear();
}

template <class Instructions, bool Interleaved>
void multiply_by_vectors(const Band& band, Interval columns, PrefetchQueue& ahead) {
  static constexpr auto kTiles = for_each_size(
      []<int Rows, int Vectors> { return &band_tiles<Instructions, Interleaved, Rows, Vectors>; });
  const auto [begin, end] = columns;
  const int64_t whole = end / kTileColumns * kTileColumns;
  if (begin < whole) kTiles[size_number(band.rows, kTileColumns)](band, {begin, whole}, ahead);
  if (whole < end) kTiles[size_number(band.rows, end - whole)](band, {whole, end}, ahead);
  if (!band.rounded.data) return;
  with_float_or_half(band.rounded_format, [&]<class Half> {
    for (int64_t row = 0; row < band.rows; ++row) {
      convert(band.c[row] + columns.begin, columns.size(),
              reinterpret_cast<Half*>(band.rounded[row] + columns.begin));
    }
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
