#pragma once

// Tests of a run of values, which stop at the first that fails.

#include <array>

#include "stoker/kernels/cpu/formats.h"

namespace stoker::kernels::inline STOKER_ISA {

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

/// Whether `change(value)` is zero for all `size` values.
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

}  // namespace stoker::kernels::inline STOKER_ISA
