#pragma once

#include <algorithm>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/narrow_state.h"

namespace stoker::kernels::inline STOKER_ISA {

/// The rounding noise of an array from element `first` on.
struct Noise {
  /// `bits` random bits for each lane of the vector at `index`.
  Words at(int64_t index, int bits) const {
    Words x = (std::bit_cast<Words>(lane_numbers()) + static_cast<uint32_t>(first + index)) ^ key;
    x = (x ^ x >> 16) * kNoiseFactors[0];
    return (x ^ x >> 15) * kNoiseFactors[1] >> (32 - bits);
  }

  uint32_t key;
  int64_t first;
};

/// Stores `size` values in 16 bits, rounded at random.
template <class Half>
void store_at_random(const float* values, int64_t size, Noise noise, Half* to) {
  for_each_vector(0, size, [=](int64_t i, int64_t count) {
    const Vec value = load(values + i, count);
    if constexpr (std::is_same_v<Half, Bf16>) {
      store_codes(&to[i].code, (bits_of(value) + noise.at(i, 16)) >> 16, count);
    } else {
      // fp16's subnormals have the spacing of its smallest normal numbers, so are moved there.
      constexpr auto kSmallest = std::bit_cast<uint32_t>(F16::kSmallestNormal);
      const Vec shift = abs(value) < F16::kSmallestNormal
                            ? from_bits((bits_of(value) & 0x80000000U) | kSmallest)
                            : Vec{};
      const Words rounded = (bits_of(value + shift) + noise.at(i, 13)) & ~0x1fffU;
      store(to + i, from_bits(rounded) - shift, count);
    }
  });
}

template <bool Signed>
void unpack_block(const uint8_t* block, float* values) {
  uint16_t base = 0;
  std::memcpy(&base, block + kPackedBlock, sizeof base);
  for (int64_t i = 0; i < kPackedBlock; i += kLanes) {
    const Words codes = load_codes(block + i, kLanes);
    const Words size = Signed ? codes & 0x7fU : codes;
    const Words bits = (size + base) << kPackedShift;
    store(values + i, from_bits(!Signed ? bits : size == 0U ? Words{} : bits | codes >> 7 << 31));
  }
}

/// Calls `meanwhile(index)` for each vector.
template <bool Signed>
void pack_block(const float* values, Noise noise, uint8_t* block, const auto meanwhile) {
  constexpr int32_t kTopCode = Signed ? 127 : 255;
  const auto magnitude = [=](int64_t i) { return std::bit_cast<Ints>(abs(load(values + i))); };
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints tops{};
  for (int64_t i = 0; i < kPackedBlock; i += 4 * kLanes) {
    tops = larger(tops, larger(larger(magnitude(i), magnitude(i + kLanes)),
                               larger(magnitude(i + 2 * kLanes), magnitude(i + 3 * kLanes))));
  }
  const auto top = std::bit_cast<int32_t>(fold_lanes(std::bit_cast<Vec>(tops), [&](Vec a, Vec b) {
    return std::bit_cast<Vec>(larger(std::bit_cast<Ints>(a), std::bit_cast<Ints>(b)));
  }));
  // The largest may round up by one.
  const auto base = static_cast<uint16_t>(std::max((top >> kPackedShift) + 1 - kTopCode, 0));
  std::memcpy(block + kPackedBlock, &base, sizeof base);
  for (int64_t i = 0; i < kPackedBlock; i += kLanes) {
    meanwhile(i);
    const Words rounded =
        (std::bit_cast<Words>(magnitude(i)) + noise.at(i, kPackedShift)) >> kPackedShift;
    const Ints code = std::bit_cast<Ints>(rounded) - base;
    const auto size = std::bit_cast<Words>(code > 0 ? code : Ints{});
    store_codes(block + i, Signed ? size | bits_of(load(values + i)) >> 31 << 7 : size, kLanes);
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
