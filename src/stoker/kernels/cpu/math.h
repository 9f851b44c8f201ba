#pragma once

// Elementary functions on vectors, and reductions over arrays.

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Horner's rule; the constant term comes first.
template <class... Rest>
Vec polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

/// e^x for x < 88, within 2 units in the last place. Results too small to be normal become zero,
/// and NaN stays NaN.
inline Vec exp(Vec x) {
  // e^x = 2^n e^r, where n = round(x / ln 2). Adding 1.5 * 2^23 rounds to an integer and leaves it
  // in the low bits, here with the exponent's bias.
  constexpr float kRounder = 12582912.0F + 127.0F;
  const Vec rounded = x * std::numbers::log2e_v<float> + kRounder;
  const Vec n = rounded - kRounder;
  // ln 2 is split so that the first product is exact.
  const Vec r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const Vec power = std::bit_cast<Vec>(std::bit_cast<Words>(rounded) << 23);
  const Vec series = polynomial(r, 1.0F, 1.0F, 0.49999994F, 0.16666521F, 0.041668389F,
                                0.0083687100F, 0.0013814613F);
  return x < -87.0F ? Vec{} : series * power;
}

/// The largest of `size` values, passing over NaN; -infinity if there is none.
template <class Element>
float largest(const Element* values, int64_t size) {
  Vec top = splat(-kInfinity);
  for_each_vector(0, size, [&](int64_t i, int64_t count) {
    top = max(pad(load(values + i, count), count, -kInfinity), top);
  });
  return max_of_lanes(top);
}

/// Sums `term(index, count)` over the vectors of [0, size). Lanes from `count` on are left out.
/// Summing in blocks keeps the rounding error of long rows small.
template <class Term>
[[gnu::always_inline]] inline float sum_over(int64_t size, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanes;
  Vec total{};
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    Vec block{};
    for_each_vector(begin, std::min(size, begin + kBlock),
                    [&](int64_t i, int64_t count) { block += pad(term(i, count), count, 0.0F); });
    total += block;
  }
  return sum_of_lanes(total);
}

/// A smooth activation is x times a gate, so its derivative is gate + x slope.
struct Gate {
  Vec value;
  Vec slope;
};

[[gnu::always_inline]] inline Gate logistic_gate(Vec x) {
  const Vec small = exp(-abs(x));
  const Vec upper = 1.0F / (1.0F + small);
  const Vec lower = small * upper;
  return {x < 0.0F ? lower : upper, lower * upper};
}

/// Near zero the quotient would cancel, so a series takes over (Moshier's, from Cephes).
inline Vec tanh(Vec x) {
  const Vec size = abs(x);
  const Vec small = exp(-2.0F * size);
  const Vec far = (1.0F - small) / (1.0F + small);
  const Vec square = x * x;
  const Vec near = size + size * square *
                              polynomial(square, -3.33332819422e-1F, 1.33314422036e-1F,
                                         -5.37397155531e-2F, 2.06390887954e-2F, -5.70498872745e-3F);
  return from_bits(bits_of(square < 0.39F ? near : far) | (bits_of(x) & 0x80000000U));
}

/// False if a lane is NaN.
inline bool is_zero(Vec value) {
#ifdef STOKER_AVX512
  return _mm512_cmpneq_ps_mask(value, Vec{}) == 0;
#elif defined(STOKER_AVX2)
  return _mm256_movemask_ps(std::bit_cast<Vec>(value != 0.0F)) == 0;
#else
  const auto halves = std::bit_cast<std::array<uint64_t, 2> >(value != 0.0F);
  return (halves[0] | halves[1]) == 0;
#endif
}

/// Whether `change(value)` is zero for all `size` values. Stops at the first for which it is not.
template <class Element>
bool all_become_zero(const Element* values, int64_t size, const auto& change) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    if (!is_zero(change(load(values + i, kLanes)))) return false;
  }
  return i == size || is_zero(change(load(values + i, size - i)));
}

template <class Element>
bool all_zero(const Element* values, int64_t size) {
  return all_become_zero(values, size, [](Vec value) { return value; });
}

template <class Element>
bool all_finite(const Element* values, int64_t size) {
  return all_become_zero(values, size, [](Vec value) { return value * 0.0F; });
}

/// total = the sum of `parts` arrays of `size` floats that lie `stride` apart, added in their
/// order. `total` may be the first of them.
template <class Element>
void add_parts(const float* first, int64_t parts, int64_t stride, int64_t size, Element* total) {
  // The threads are awake, so the tasks may be small.
  const int64_t grain = round_up(divide_up(kElementsPerTask / 4, parts), 16);
  parallel_for(size, grain, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, int64_t count) {
      Vec sum{};
      for (int64_t part = 0; part < parts; ++part) sum += load(first + part * stride + i, count);
      store(total + i, sum, count);
    });
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
