#pragma once

#include <type_traits>

#include "stoker/kernels/cpu/formats.h"

namespace stoker::kernels::inline STOKER_ISA {

/// output[i] = function(inputs[i]...) for i in [begin, end), a vector at a time. The lanes are in
/// no particular order. The output may be one of the inputs.
template <class Output, class... Inputs>
[[gnu::always_inline]] inline void map_lanes(int64_t begin, int64_t end, const auto& function,
                                             Output* output, const Inputs*... inputs) {
  if constexpr (std::is_same_v<Output, Bf16> && (std::is_same_v<Inputs, Bf16> && ...)) {
    // Each half of a word is the top of a float, so pairs are converted without leaving a lane.
    const auto pairs_at = [](const Bf16* from) {
      Words pairs;
      std::memcpy(&pairs, from, sizeof pairs);
      return pairs;
    };
    for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
      const Vec low = function(from_bits(pairs_at(inputs + begin) << 16)...);
      const Vec high = function(from_bits(pairs_at(inputs + begin) & 0xffff0000U)...);
      const Words pairs = Bf16::encode(low) | bits_of(Bf16::round(high));
      std::memcpy(&output[begin].code, &pairs, sizeof pairs);
    }
  }
  for_each_vector(begin, end, [&](int64_t i, int64_t count) {
    store(output + i, function(load(inputs + i, count)...), count);
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
