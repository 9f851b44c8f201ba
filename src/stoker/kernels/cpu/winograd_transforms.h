#pragma once

// Winograd's F(4, 3), which gets 4 outputs of a 3-tap filter from 6 multiplications:
//
//     y = A^T [(G g) * (B^T d)]        dg = G^T [(A dy) * (B^T d)]
//
// It evaluates polynomials at 0, +-a, +-b and infinity, and interpolates their product. The usual
// a = 1 and b = 2 would round several times worse in fp32, and save nothing where adds are fused.

#include <array>

#include "stoker/kernels/cpu/simd.h"

namespace stoker::kernels::inline STOKER_ISA::winograd {

template <size_t Size>
using Line = std::array<Vec, Size>;

inline constexpr float kA = 0.625F;
inline constexpr float kB = 1.5F;
inline constexpr float kA2 = kA * kA;
inline constexpr float kB2 = kB * kB;

// The reciprocals of each point's product of distances to the other points.
inline constexpr float kScale0 = 1 / (kA2 * kB2);
inline constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
inline constexpr float kScaleB = 1 / (2 * kB2 * (kB2 - kA2));

/// B^T d
inline Line<6> from_input(const Line<6>& d) {
  const Vec even_a = d[4] - kB2 * d[2];
  const Vec odd_a = d[3] - kB2 * d[1];
  const Vec even_b = d[4] - kA2 * d[2];
  const Vec odd_b = d[3] - kA2 * d[1];
  return {d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0],
          even_a + kA * odd_a,
          even_a - kA * odd_a,
          even_b + kB * odd_b,
          even_b - kB * odd_b,
          d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1]};
}

/// G g
inline Line<6> from_weight(const Line<3>& g) {
  const Vec even_a = kScaleA * g[0] + kScaleA * kA2 * g[2];
  const Vec even_b = kScaleB * g[0] + kScaleB * kB2 * g[2];
  return {kScale0 * g[0],
          even_a + kScaleA * kA * g[1],
          even_a - kScaleA * kA * g[1],
          even_b + kScaleB * kB * g[1],
          even_b - kScaleB * kB * g[1],
          g[2]};
}

/// G^T m
inline Line<3> to_weight(const Line<6>& m) {
  const Vec sum_a = m[1] + m[2];
  const Vec sum_b = m[3] + m[4];
  return {kScale0 * m[0] + kScaleA * sum_a + kScaleB * sum_b,
          kScaleA * kA * (m[1] - m[2]) + kScaleB * kB * (m[3] - m[4]),
          m[5] + kScaleA * kA2 * sum_a + kScaleB * kB2 * sum_b};
}

/// A dy
inline Line<6> from_output(const Line<4>& y) {
  const Vec even_a = y[0] + kA2 * y[2];
  const Vec odd_a = y[1] + kA2 * y[3];
  const Vec even_b = y[0] + kB2 * y[2];
  const Vec odd_b = y[1] + kB2 * y[3];
  return {y[0], even_a + kA * odd_a, even_a - kA * odd_a, even_b + kB * odd_b, even_b - kB * odd_b,
          y[3]};
}

/// A^T m
inline Line<4> to_output(const Line<6>& m) {
  const Vec sum_a = m[1] + m[2];
  const Vec sum_b = m[3] + m[4];
  const Vec difference_a = m[1] - m[2];
  const Vec difference_b = m[3] - m[4];
  return {m[0] + sum_a + sum_b, kA * difference_a + kB * difference_b, kA2 * sum_a + kB2 * sum_b,
          m[5] + kA * kA2 * difference_a + kB * kB2 * difference_b};
}

/// Applies a transform down the columns of a square and then along its rows. `read(i)` and
/// `write(i, value)` number the elements row by row.
template <size_t In, size_t Out>
[[gnu::always_inline, gnu::flatten]] inline void in_two_dimensions(
    Line<Out> (&transform)(const Line<In>&), const auto& read, const auto& write) {
  std::array<Line<In>, Out> half;
#pragma GCC unroll 6
  for (size_t column = 0; column < In; ++column) {
    Line<In> line;
#pragma GCC unroll 6
    for (size_t row = 0; row < In; ++row) line[row] = read(static_cast<int64_t>(row * In + column));
    const Line<Out> result = transform(line);
#pragma GCC unroll 6
    for (size_t row = 0; row < Out; ++row) half[row][column] = result[row];
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < Out; ++row) {
    const Line<Out> result = transform(half[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < Out; ++column) {
      write(static_cast<int64_t>(row * Out + column), result[column]);
    }
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA::winograd
