#pragma once

// The tile of fp32 multiply-adds, for kernels that need no other and lay out their own operands.

#include <algorithm>

#include "stoker/kernels/cpu/tile.h"

namespace stoker::kernels::inline STOKER_ISA {

// A tile's sums, one row of b and one element of a must fit the vector registers together.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kIsa == Isa::avx512 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

/// An interleaved band has this many floats for each step in depth, of which the first are its
/// rows'.
inline constexpr int64_t kInterleave = 8;

/// The height of the next tile when `rows` are left. The last two tiles share their rows evenly,
/// since a very flat tile has too few sums to keep the multipliers busy.
constexpr int64_t tile_height(int64_t rows) {
  return rows <= kTileRows ? rows : std::min(kTileRows, divide_up(rows, 2));
}

/// Any size, on the calling thread and with no packing: for operands that are in cache.
void multiply(const TileMatmul& matmul);

/// c = a b, for at most 32 rows and columns, which are packed on the stack.
void multiply_unpacked(const Runs& a, const Runs& b, float* c, int64_t c_stride);

/// Copies `rows` x `columns` of `from`, whose rows or columns are contiguous, into rows that are
/// padded with zeros to whole vectors.
void pack(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride);

/// The same from any format.
void pack(const Operand& from, int64_t rows, int64_t columns, float* to, int64_t to_stride);

/// `Tile::pack` for a word to a value. Panels that are `kTileRows` wide are interleaved bands.
void pack_floats(const Runs& from, Interval rows, Interval columns, const Panels& to);

}  // namespace stoker::kernels::inline STOKER_ISA
