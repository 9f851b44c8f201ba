#pragma once

#include <algorithm>
#include <array>

#include "stoker/kernels/cpu/formats.h"

namespace stoker::kernels::inline STOKER_ISA {

/// The values at the even places of `first` and then `second`, and those at the odd places.
inline std::array<Vec, 2> unzip(Vec first, Vec second) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return std::array<Vec, 2>{__builtin_shufflevector(first, second, (2 * Lane)...),
                              __builtin_shufflevector(first, second, (2 * Lane + 1)...)};
  }(std::make_integer_sequence<int, kLanes>{});
}

using Square = std::array<Vec, kLanes>;

/// Swaps the off-diagonal `Size` x `Size` blocks of every diagonal block of twice that size.
template <int Size>
[[gnu::always_inline]] inline void swap_blocks(Square& square) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Size) != 0) continue;
    const Vec upper = square[row];
    const Vec lower = square[row + Size];
    [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      square[row] =
          __builtin_shufflevector(upper, lower, ((Lane & Size) ? kLanes + Lane - Size : Lane)...);
      square[row + Size] =
          __builtin_shufflevector(upper, lower, ((Lane & Size) ? kLanes + Lane : Lane + Size)...);
    }(std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Size > 1) swap_blocks<Size / 2>(square);
}

/// Writes the transpose of a `rows` x `columns` matrix. If `Padded`, each written row is filled
/// with zeros up to a whole number of vectors.
template <bool Padded, class Pointer>
void transpose(Pointer from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
               int64_t to_stride) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    const int64_t height = std::min(kLanes, rows - top);
    const auto move_square = [&](int64_t left, int64_t tall,
                                 int64_t wide) __attribute__((always_inline)) {
      Square square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < tall ? load(from + (top + i) * from_stride + left, wide) : Vec{};
      }
      swap_blocks<kLanes / 2>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < wide) store(to + (left + i) * to_stride + top, square[i], Padded ? kLanes : tall);
      }
    };
    // Whole squares come first, with their sizes as constants.
    int64_t left = 0;
    for (; height == kLanes && left + kLanes <= columns; left += kLanes)
      move_square(left, kLanes, kLanes);
    for (; left < columns; left += kLanes)
      move_square(left, height, std::min(kLanes, columns - left));
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
