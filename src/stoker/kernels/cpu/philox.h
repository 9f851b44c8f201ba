#pragma once

#include <array>

#include "stoker/kernels/cpu/simd.h"
#include "stoker/kernels/dropout.h"

namespace stoker::kernels::inline STOKER_ISA {

/// 32-bit values in the low halves of 64-bit lanes, where their full products fit. The high halves
/// may hold anything.
using Wide [[gnu::vector_size(kLanes * 4)]] = uint64_t;

inline Wide multiply_low_halves(Wide value, uint32_t factor) {
#ifdef STOKER_AVX512
  return std::bit_cast<Wide>(
      _mm512_maskz_mul_epu32(0xff, std::bit_cast<__m512i>(value), _mm512_set1_epi64(factor)));
#elif defined(STOKER_AVX2)
  return std::bit_cast<Wide>(
      _mm256_mul_epu32(std::bit_cast<__m256i>(value), _mm256_set1_epi64x(factor)));
#else
  return (value & 0xffffffffU) * factor;
#endif
}

/// Writes words [first, first + count) of `bits`.
inline void draw_words(RandomBits bits, uint64_t first, int64_t count, uint32_t* words) {
  constexpr int kWidth = kLanes / 2;
  constexpr int kBlocks = RandomBits::kDigits / 4;
  // As many blocks go through the rounds together as the registers hold, to hide the multiplies.
  constexpr int kTogether = kIsa == Isa::avx512 ? 6 : 3;
  Wide counter{};
  for (int lane = 0; lane < kWidth; ++lane) counter[lane] = first + lane;

  for (int64_t done = 0; done < count; done += kWidth, counter += kWidth) {
    Wide below{};
#pragma GCC unroll 2
    for (int base = 0; base < kBlocks; base += kTogether) {
      std::array<std::array<Wide, 4>, kTogether> blocks;
#pragma GCC unroll 6
      for (int i = 0; i < kTogether; ++i) {
        blocks[i] = {counter, counter >> 32, Wide{} + static_cast<uint64_t>(base + i), Wide{}};
      }
      uint64_t low_key = bits.seed;
      uint64_t high_key = bits.seed >> 32;
      for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
#pragma GCC unroll 6
        for (auto& block : blocks) {
          const Wide left = multiply_low_halves(block[0], 0xD2511F53);
          const Wide right = multiply_low_halves(block[2], 0xCD9E8D57);
          block = {(right >> 32) ^ block[1] ^ low_key, right, (left >> 32) ^ block[3] ^ high_key,
                   left};
        }
      }
      // Compares 32 numbers with the threshold at once, a binary digit at a time.
#pragma GCC unroll 24
      for (int i = 0; i < 4 * kTogether; ++i) {
        const Wide digit = blocks[i / 4][i % 4];
        const uint64_t wanted = 0 - static_cast<uint64_t>(bits.threshold >> (4 * base + i) & 1);
        below = (below & digit) | (wanted & (below | digit));
      }
    }
    for (int lane = 0; lane < kWidth && done + lane < count; ++lane) {
      words[done + lane] = static_cast<uint32_t>(below[lane]);
    }
  }
}

/// The bits for the vector that starts at element `index`, a multiple of `kLanes`.
inline uint32_t bits_at(const uint32_t* words, int64_t index) {
  return words[index >> 5] >> (index & 31);
}

}  // namespace stoker::kernels::inline STOKER_ISA
