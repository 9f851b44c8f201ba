#pragma once

// How an update keeps weights and state in low precision.
//
// Rounding is stochastic: up or down at random, with the odds that make the mean exact. A change
// far below the spacing of the stored values then still takes effect over many steps.
//
// 8-bit state is packed in blocks of 256 codes and then a 16-bit base. A code plus the base is the
// exponent and the top three mantissa bits of an fp32 magnitude, and the base puts the block's
// largest magnitude at the top of the codes' range. All blocks thus round to one grid, and a change
// of base loses nothing. The first state has a sign bit, and a range of 2^16 below which it is
// zero. The others have a range of 2^32 below which they are raised. Both make a step smaller.

#include <bit>
#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

inline constexpr int64_t kPackedBlock = 256;
inline constexpr int64_t kPackedBytes = kPackedBlock + 2;
inline constexpr int kPackedShift = 20;

inline constexpr uint32_t kFirstNoiseFactor = 0x21f0aaad;
inline constexpr uint32_t kSecondNoiseFactor = 0x735a2d97;

/// A key for each array of each tensor at each step. `array` is 0 for the weight, and 1 on for its
/// state. No generator is drawn from, so that processes with different seeds round alike.
STOKER_HOST_DEVICE constexpr uint32_t noise_key(int64_t steps, int64_t tensor, int array) {
  uint64_t x = (static_cast<uint64_t>(steps) << 24) + tensor * 4 + array + 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;  // SplitMix64's finaliser
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x >> 32;
}

// In what follows, a Float and a Word are 32 bits each, or vectors of those.

/// The rounding noise of the element at `index`.
template <class Word>
STOKER_HOST_DEVICE Word noise_at(Word index, uint32_t key) {
  Word x = index ^ key;
  x = (x ^ x >> 16) * kFirstNoiseFactor;
  return (x ^ x >> 15) * kSecondNoiseFactor;
}

template <class Float, class Word>
STOKER_HOST_DEVICE Word stochastic_bf16_code(Float value, Word noise) {
  return (std::bit_cast<Word>(value) + (noise >> 16)) >> 16;
}

/// A neighbouring value that fp16 holds exactly.
template <class Float, class Word>
STOKER_HOST_DEVICE Float stochastic_f16(Float value, Word noise) {
  // fp16's subnormals have the spacing of its smallest normal numbers, so are moved there.
  constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  const auto bits = std::bit_cast<Word>(value);
  const auto shift = std::bit_cast<Float>(
      (bits & 0x7fffffffU) < kSmallestNormal ? (bits & 0x80000000U) | kSmallestNormal : Word{});
  return std::bit_cast<Float>((std::bit_cast<Word>(value + shift) + (noise >> 19)) & ~0x1fffU) -
         shift;
}

/// For a block whose largest magnitude has the bits `top`. That may round up by one.
STOKER_HOST_DEVICE uint32_t packed_base(int32_t top, bool is_signed) {
  const int32_t base = (top >> kPackedShift) + 1 - (is_signed ? 127 : 255);
  return base > 0 ? base : 0;
}

/// These two take and give the bits of an fp32 value.
template <class Word>
STOKER_HOST_DEVICE Word packed_code(Word bits, Word noise, uint32_t base, bool is_signed) {
  const Word rounded = ((bits & 0x7fffffffU) + (noise >> (32 - kPackedShift))) >> kPackedShift;
  const Word size = (rounded > base ? rounded : Word{} + base) - base;
  return is_signed ? size | bits >> 31 << 7 : size;
}

template <class Word>
STOKER_HOST_DEVICE Word unpacked(Word code, uint32_t base, bool is_signed) {
  const Word size = is_signed ? code & 0x7fU : code;
  const Word bits = (size + base) << kPackedShift;
  return !is_signed ? bits : size == 0U ? Word{} : bits | code >> 7 << 31;
}

}  // namespace stoker::kernels
