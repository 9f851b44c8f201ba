#pragma once

// The register tile under every matrix product, and the packing that feeds it.

#include <algorithm>

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/matrix.h"

namespace stoker::kernels::inline STOKER_ISA {

// A tile's sums, one row of b and one element of a must fit the vector registers together.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kIsa == Isa::avx512 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

/// The height of the next tile when `rows` are left. The last two tiles share their rows evenly,
/// since a very flat tile has too few sums to keep the multipliers busy.
constexpr int64_t tile_height(int64_t rows) {
  return rows <= kTileRows ? rows : std::min(kTileRows, divide_up(rows, 2));
}

/// Left to itself, the compiler fuses this in some tiles and not in others. The bits would then
/// depend on the number of threads.
inline Vec scale_and_add(float factor, Vec value, Vec addend) {
#ifdef STOKER_AVX512
  return _mm512_fmadd_ps(splat(factor), value, addend);
#elif defined(STOKER_AVX2)
  return _mm256_fmadd_ps(splat(factor), value, addend);
#else
  Vec scaled = factor * value;
  asm("" : "+m"(scaled));
  return scaled + addend;
#endif
}

/// c = alpha a b + addend.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;                  ///< Any strides.
  const float* b = nullptr;  ///< Rows are contiguous and readable up to a whole vector.
  int64_t b_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  float alpha = 1;
  const float* addend = nullptr;  ///< Null for none. May be `c`, or a bias with a stride of 0.
  int64_t addend_stride = 0;

  /// Makes it c += alpha a b.
  Product& accumulate() {
    addend = c;
    addend_stride = c_stride;
    return *this;
  }

  Product rows_from(int64_t row, int64_t count) const {
    Product part = *this;
    part.rows = count;
    part.a.data = a.at(row, 0);
    part.c += row * c_stride;
    if (addend) part.addend += row * addend_stride;
    return part;
  }
};

/// Needs at most `kTileRows` rows and `kTileColumns` columns.
void multiply_tile(const Product& product);

/// Any size, on the calling thread and with no packing: for operands that are in cache.
void multiply(const Product& product);

/// Copies `rows` x `columns` of `from`, whose rows or columns are contiguous, into rows that are
/// padded with zeros to whole vectors.
void pack(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);

/// The same from any format.
void pack(const Operand& from, int64_t rows, int64_t columns, float* to, int64_t to_stride);

}  // namespace stoker::kernels::inline STOKER_ISA
