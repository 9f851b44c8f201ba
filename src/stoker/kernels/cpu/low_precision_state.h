#pragma once

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/low_precision_state.h"

namespace stoker::kernels::inline STOKER_ISA {

/// The rounding noise of an array from element `first` on.
struct Noise {
  Words at(int64_t index) const {
    return noise_at(std::bit_cast<Words>(lane_numbers()) + static_cast<uint32_t>(first + index),
                    key);
  }

  uint32_t key;
  int64_t first;
};

/// Stores `size` values in 16 bits, with stochastic rounding.
template <class Half>
void store_stochastic(const float* values, int64_t size, Noise noise, Half* to) {
  for_each_vector(0, size, [=](int64_t i, int64_t count) {
    const Vec value = load(values + i, count);
    if constexpr (std::is_same_v<Half, Bf16>) {
      store_codes(&to[i].code, stochastic_bf16_code(value, noise.at(i)), count);
    } else {
      store(to + i, stochastic_f16(value, noise.at(i)), count);
    }
  });
}

template <bool Signed>
void unpack_block(const uint8_t* block, float* values) {
  uint16_t base = 0;
  std::memcpy(&base, block + kPackedBlock, sizeof base);
  for (int64_t i = 0; i < kPackedBlock; i += kLanes) {
    store(values + i, from_bits(unpacked(load_codes(block + i, kLanes), base, Signed)));
  }
}

/// Calls `meanwhile(index)` for each vector.
template <bool Signed>
void pack_block(const float* values, Noise noise, uint8_t* block, const auto meanwhile) {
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
  const auto base = static_cast<uint16_t>(packed_base(top, Signed));
  std::memcpy(block + kPackedBlock, &base, sizeof base);
  for (int64_t i = 0; i < kPackedBlock; i += kLanes) {
    meanwhile(i);
    store_codes(block + i, packed_code(bits_of(load(values + i)), noise.at(i), base, Signed),
                kLanes);
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
