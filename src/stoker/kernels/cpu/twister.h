#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/threads.h"
#include "stoker/kernels/twister.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Adds `count` words, a whole number of vectors, to the `Twister::kWords` that begin `sequence`.
inline void twist(uint32_t* sequence, int64_t count) {
  for (uint32_t* at = sequence; at < sequence + count; at += kLanes) {
    const Words first = load_words(at);
    const Words joined = first ^ ((first ^ load_words(at + 1)) & 0x7fffffffU);
    const auto is_odd = std::bit_cast<Words>(std::bit_cast<Ints>(joined << 31) >> 31);
    const Words made =
        load_words(at + Twister::kMiddle) ^ (joined >> 1) ^ (is_odd & Twister::kMatrix);
    std::memcpy(at + Twister::kWords, &made, sizeof made);
  }
}

/// The number that is drawn for a word of the sequence, or for each of a vector's.
template <class Word>
Word tempered(Word word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680U;
  word ^= (word << 15) & 0xefc60000U;
  return word ^ (word >> 18);
}

/// `from`, `distance` words further on, in a time that is the same for any. Uses the workspace.
inline Twister jumped(const Twister& from, int64_t distance) {
  const JumpPolynomial& polynomial = jump_polynomial(distance);
  auto* const sequence = reinterpret_cast<uint32_t*>(workspace());
  std::ranges::copy(from.words, sequence);
  twist(sequence, 64 * std::ssize(polynomial));

  Twister to{.used = from.used};
  std::array<Words, 13> sums;
  static_assert(Twister::kWords % (sums.size() * kLanes) == 0);
  for (int64_t first = 0; first < Twister::kWords; first += std::ssize(sums) * kLanes) {
    sums = {};
    for (int64_t element = 0; element < std::ssize(polynomial); ++element) {
      for (uint64_t terms = polynomial[element]; terms != 0; terms &= terms - 1) {
        const uint32_t* const words = sequence + first + 64 * element + std::countr_zero(terms);
#pragma GCC unroll 13
        for (size_t i = 0; i < sums.size(); ++i) sums[i] ^= load_words(words + i * kLanes);
      }
    }
    std::memcpy(&to.words[first], sums.data(), sizeof sums);
  }
  return to;
}

/// The same, by the quicker way. `distance` is a whole number of states.
inline Twister advanced(Twister twister, int64_t distance) {
  constexpr int64_t kWordsInTimeOfJump = 1'500'000;
  if (distance > kWordsInTimeOfJump) return jumped(twister, distance);
  constexpr int64_t kAtOnce = 8 * Twister::kWords;
  alignas(64) std::array<uint32_t, Twister::kWords + kAtOnce> sequence;
  for (int64_t done = 0; done < distance; done += kAtOnce) {
    const int64_t count = std::min(kAtOnce, distance - done);
    std::ranges::copy(twister.words, sequence.begin());
    twist(sequence.data(), count);
    std::copy_n(&sequence[count], Twister::kWords, twister.words.begin());
  }
  return twister;
}

}  // namespace stoker::kernels::inline STOKER_ISA
