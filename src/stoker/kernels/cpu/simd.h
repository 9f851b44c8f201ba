#pragma once

// Vectors of the widest kind that this compilation allows. Arithmetic and comparisons are the
// compiler's own vector operators; only what those cannot say is spelt out per instruction set.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "stoker/kernels/job.h"

#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
#include <immintrin.h>
#endif

#ifdef STOKER_AVX512
#define STOKER_ISA avx512
#elif defined(STOKER_AVX2)
#define STOKER_ISA avx2
#else
#define STOKER_ISA portable
#endif

// Each build has a namespace of its own, so that the linker never mixes their inline functions.
namespace stoker::kernels::inline STOKER_ISA {

inline constexpr Isa kIsa = Isa::STOKER_ISA;
inline constexpr int64_t kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;

using Vec [[gnu::vector_size(kLanes * 4)]] = float;
using Ints [[gnu::vector_size(kLanes * 4)]] = int32_t;
using Words [[gnu::vector_size(kLanes * 4)]] = uint32_t;

/// Subtracting zero, unlike adding it, keeps every value as it is and so compiles to a broadcast.
inline Vec splat(float value) { return value - Vec{}; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

/// True in the first `count` lanes.
inline Ints first_lanes(int64_t count) { return lane_numbers() < static_cast<int32_t>(count); }

inline Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

inline Words load_words(const uint32_t* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

/// Loads `count` <= kLanes floats and zeroes the other lanes.
inline Vec load(const float* from, int64_t count) {
  if (count == kLanes) return load(from);
#ifdef STOKER_AVX512
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif defined(STOKER_AVX2)
  return _mm256_maskload_ps(from, std::bit_cast<__m256i>(first_lanes(count)));
#else
  Vec value{};
  for (int64_t lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}

inline void store(float* to, Vec value, int64_t count) {
  if (count == kLanes) return store(to, value);
#ifdef STOKER_AVX512
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), value);
#elif defined(STOKER_AVX2)
  _mm256_maskstore_ps(to, std::bit_cast<__m256i>(first_lanes(count)), value);
#else
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = value[lane];
#endif
}

/// Asks for `rows` runs of `count` elements to be brought into the L2 cache.
template <class Element>
void prefetch(const Element* data, int64_t stride, int64_t rows, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(Element);
  for (int64_t row = 0; row < rows; ++row) {
    const Element* run = data + row * stride;
    for (int64_t i = 0; i < count; i += kLine) __builtin_prefetch(run + i, 0, 2);
    __builtin_prefetch(run + count - 1, 0, 2);
  }
  asm volatile("");  // Else GCC deems a function that only prefetches useless, and drops its calls.
}

/// Calls `body(index, count)` for each vector of [begin, end). Inlining makes `count` a constant in
/// the main loop, so only the last call pays for masks. GCC inlines a large body only if the
/// caller is marked `flatten`.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  int64_t index = begin;
  for (; index + kLanes <= end; index += kLanes) body(index, kLanes);
  if (index < end) body(index, end - index);
}

/// Replaces the lanes from `count` on.
inline Vec pad(Vec value, int64_t count, float filler) {
  return count == kLanes ? value : first_lanes(count) ? value : splat(filler);
}

/// Gives `b` where either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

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

inline Vec abs(Vec value) { return std::bit_cast<Vec>(std::bit_cast<Words>(value) & 0x7fffffffU); }

inline Vec sqrt(Vec value) {
#ifdef STOKER_AVX512
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(STOKER_AVX2)
  return _mm256_sqrt_ps(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
#endif
}

/// Folds the lanes pairwise, in a fixed order.
template <class Combine>
float fold_lanes(Vec value, const Combine& combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vec partner{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) partner[lane] = value[lane ^ distance];
    value = combine(value, partner);
  }
  return value[0];
}

inline float sum_of_lanes(Vec value) {
  return fold_lanes(value, [](Vec a, Vec b) { return a + b; });
}

inline float max_of_lanes(Vec value) {
  return fold_lanes(value, [](Vec a, Vec b) { return max(a, b); });
}

/// Keeps lane i where bit i of `bits` is set, and takes the others from `otherwise`.
inline Vec keep_lanes(uint32_t bits, Vec value, Vec otherwise = Vec{}) {
#ifdef STOKER_AVX512
  return _mm512_mask_mov_ps(otherwise, static_cast<__mmask16>(bits), value);
#else
  return (bits & ((Words{} + 1U) << std::bit_cast<Words>(lane_numbers()))) != 0 ? value : otherwise;
#endif
}

}  // namespace stoker::kernels::inline STOKER_ISA
