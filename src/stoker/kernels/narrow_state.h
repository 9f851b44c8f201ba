#pragma once

// How an update keeps weights and state in fewer than 32 bits.
//
// Values are rounded up or down at random, with the odds that make the mean exact. A change far
// below the spacing of the stored values then still takes effect over many steps.
//
// 8-bit state is packed in blocks of 256 codes and then a 16-bit base. A code plus the base is the
// exponent and the top three mantissa bits of an fp32 magnitude, and the base puts the block's
// largest magnitude at the top of the codes' range. All blocks thus round to one grid, and a change
// of base loses nothing. The first state has a sign bit, and a range of 2^16 below which it is
// zero. The others have a range of 2^32 below which they are raised. Both make a step smaller.

#include <cstdint>

namespace stoker::kernels {

inline constexpr int64_t kPackedBlock = 256;
inline constexpr int64_t kPackedBytes = kPackedBlock + 2;
inline constexpr int kPackedShift = 20;

/// The rounding noise of element i is the top bits of x, where
///
///     x = i ^ key;  x ^= x >> 16;  x *= kNoiseFactors[0];  x ^= x >> 15;  x *= kNoiseFactors[1]
inline constexpr uint32_t kNoiseFactors[] = {0x21f0aaad, 0x735a2d97};

/// A key for each array of each tensor at each step. `array` is 0 for the weight, and 1 on for its
/// state. No generator is drawn from, so that processes with different seeds round alike.
constexpr uint32_t noise_key(int64_t steps, int64_t tensor, int array) {
  uint64_t x = (static_cast<uint64_t>(steps) << 24) + tensor * 4 + array + 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;  // SplitMix64's finaliser
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x >> 32;
}

}  // namespace stoker::kernels
