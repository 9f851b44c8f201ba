#pragma once

// A matmul for operands that come from memory about as fast as they can be multiplied. Its tile
// suits few columns, and asks for a little of what comes next with each step along the depth.

#include <array>
#include <utility>

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/tap_table.h"

namespace stoker::kernels::inline STOKER_ISA::streamed {

inline constexpr int kRows = kIsa == Isa::avx512 ? 8 : 4;
inline constexpr int kVectors = 3;

/// The memory that the next chunk of pixels will need, spread over this chunk's tiles.
class Prefetcher {
 public:
  /// `steps` is the sum of those tiles' depths.
  explicit Prefetcher(int64_t steps) : steps_(steps) {}

  /// There must be from one region of memory to four.
  void expect(Array first, int64_t elements) {
    constexpr int64_t kFastest = 32;
    const int64_t size = elements * bytes_of(first.format) / bytes_of(Format::f32);
    regions_[count_++] = {first.as<float>(), size};
    total_ += size;
    pace_ = std::min(divide_up(total_, steps_), kFastest);
  }

  int64_t pace() const { return pace_; }  ///< Floats for each step.

  /// Where a tile of that depth is to start.
  const float* advance(int64_t depth) {
    if (regions_[current_].size <= 0 && current_ + 1 < count_) ++current_;
    Region& region = regions_[current_];
    region.size -= pace_ * depth;
    return std::exchange(region.first, region.first + pace_ * depth);
  }

 private:
  struct Region {
    const float* first;
    int64_t size;
  };

  std::array<Region, 4> regions_{};
  int count_ = 0;
  int current_ = 0;
  int64_t steps_;
  int64_t total_ = 0;
  int64_t pace_ = 0;
};

/// The columns are cut into panels of near-equal numbers of vectors.
inline int64_t panels_in(int64_t columns) { return divide_up(columns, kVectors * kLanes); }

inline Range panel_of(int64_t index, int64_t columns) {
  const Range vectors = Range::share(index, panels_in(columns), divide_up(columns, kLanes));
  const int64_t first = vectors.first * kLanes;
  return {first, std::min(vectors.count * kLanes, columns - first)};
}

inline int64_t steps_in(int64_t rows, int64_t columns, int64_t depth) {
  return divide_up(rows, kRows) * panels_in(columns) * depth;
}

/// `Rows` rows from `top` on. `a` has contiguous rows, or if `Transposed`, contiguous columns.
template <int Rows, int Vectors, bool Transposed>
[[gnu::always_inline]] inline void multiply_rows(const TileMatmul& matmul, int64_t top,
                                                 Prefetcher& prefetcher) {
  const int64_t a_row_stride = Transposed ? 1 : matmul.a.row_stride;
  const int64_t a_step = Transposed ? matmul.a.column_stride : 1;
  const float* a = matmul.a.data + top * a_row_stride;
  const float* b = matmul.b;
  const float* ahead = prefetcher.advance(matmul.depth);
  const int64_t pace = prefetcher.pace();
  Vec sums[Rows][Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};

  for (int64_t left = matmul.depth; left > 0; --left, a += a_step, b += matmul.b_stride) {
    __builtin_prefetch(std::exchange(ahead, ahead + pace), 0, 2);
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      sums[i / Vectors][i % Vectors] +=
          a[i / Vectors * a_row_stride] * load(b + i % Vectors * kLanes);
    }
  }

  const int64_t last_count = matmul.columns - (Vectors - 1) * kLanes;
  const auto store_all = [&](const auto& finished) __attribute__((always_inline)) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int64_t row = top + i / Vectors;
      const int64_t column = i % Vectors * kLanes;
      const int64_t count = i % Vectors + 1 < Vectors ? kLanes : last_count;
      store(matmul.c + row * matmul.c_stride + column,
            finished(sums[i / Vectors][i % Vectors], row, column, count), count);
    }
  };
  if (!matmul.addend) return store_all([](Vec sum, auto... /*place*/) { return sum; });
  store_all([&](Vec sum, int64_t row, int64_t column, int64_t count) {
    return sum + load(matmul.addend + row * matmul.addend_stride + column, count);
  });
}

template <int Vectors, bool Transposed>
void multiply_vectors(const TileMatmul matmul, Prefetcher& prefetcher) {
  int64_t top = 0;
  for (; top + kRows <= matmul.rows; top += kRows) {
    multiply_rows<kRows, Vectors, Transposed>(matmul, top, prefetcher);
  }
  for (; top + 3 <= matmul.rows; top += 3) {
    multiply_rows<3, Vectors, Transposed>(matmul, top, prefetcher);
  }
  for (; top < matmul.rows; ++top) multiply_rows<1, Vectors, Transposed>(matmul, top, prefetcher);
}

/// One panel of `whole`, whose `b` and `b_stride` are that panel's. Its `alpha` is taken for 1.
template <bool Transposed>
void multiply_panel(TileMatmul whole, Range panel, Prefetcher& prefetcher) {
  whole.columns = panel.count;
  whole.c += panel.first;
  if (whole.addend) whole.addend += panel.first;
  switch (divide_up(panel.count, kLanes)) {
    case 1: return multiply_vectors<1, Transposed>(whole, prefetcher);
    case 2: return multiply_vectors<2, Transposed>(whole, prefetcher);
    default: return multiply_vectors<kVectors, Transposed>(whole, prefetcher);
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA::streamed
