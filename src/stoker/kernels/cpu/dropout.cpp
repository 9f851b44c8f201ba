#include "stoker/kernels/dropout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/cpu/twister.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// The fewest elements that take whole states of the twister and fill whole words of a mask.
constexpr int64_t kDrawnTogether = 2 * Twister::kWords;

/// A thread's part of a mask. It is rounded coarsely, so that jumps of one length recur.
int64_t elements_per_thread(int64_t size) {
  const int64_t groups = divide_up(size, kDrawnTogether);
  const auto unit = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(groups >> 8)));
  return kDrawnTogether * round_up(divide_up(groups, thread_count()), std::max<int64_t>(unit, 16));
}

/// Bit i is set if lane i is below `limit`.
uint32_t lanes_below(Ints numbers, int32_t limit) {
#ifdef STOKER_AVX512
  return _mm512_cmplt_epi32_mask(std::bit_cast<__m512i>(numbers), _mm512_set1_epi32(limit));
#elif defined(STOKER_AVX2)
  return _mm256_movemask_ps(std::bit_cast<__m256>(numbers < limit));
#else
  const Ints bits = (numbers < limit) & ((Ints{} + 1) << lane_numbers());
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

/// A word of a mask, from 32 pairs of the sequence's words.
uint32_t mask_word(uint64_t threshold, const uint32_t* pairs) {
  constexpr uint32_t kHighBits = (1U << 21) - 1;
  const auto high_threshold = static_cast<int32_t>(threshold >> 32);
  uint32_t bits = 0;
  uint32_t at_most = 0;
#pragma GCC unroll 8
  for (int64_t i = 0; i < 32; i += kLanes) {
    const Vec highs = unzip(from_bits(load_words(pairs + 2 * i)),
                            from_bits(load_words(pairs + 2 * i + kLanes)))[0];
    const auto numbers = std::bit_cast<Ints>(tempered(bits_of(highs)) & kHighBits);
    bits |= lanes_below(numbers, high_threshold) << i;
    at_most |= lanes_below(numbers, high_threshold + 1) << i;
  }
  // The low half matters once in two million.
  for (uint32_t ties = bits ^ at_most; ties != 0; ties &= ties - 1) {
    const int64_t i = std::countr_zero(ties);
    if (tempered(pairs[2 * i + 1]) < static_cast<uint32_t>(threshold)) bits |= 1U << i;
  }
  return bits;
}

/// Returns the twister as it is after `size` elements.
Twister draw_in_order(Twister twister, uint64_t threshold, int64_t size, uint32_t* words) {
  alignas(64) std::array<uint32_t, Twister::kWords + 2 * kDrawnTogether> sequence;
  std::ranges::copy(twister.words, sequence.begin());
  for (int64_t done = 0;; done += kDrawnTogether) {
    twist(sequence.data(), 2 * kDrawnTogether);
    const int64_t count = std::min(kDrawnTogether, size - done);
    for (int64_t i = 0; i < count; i += 32) {
      *words++ = mask_word(threshold, &sequence[twister.used + 2 * i]);
    }
    if (done + count < size) {
      std::copy_n(&sequence[2 * kDrawnTogether], Twister::kWords, sequence.begin());
      continue;
    }
    // torch renews its state only when it needs a word of the next one.
    const int64_t end = twister.used + 2 * count;
    const int64_t first = (end - 1) / Twister::kWords * Twister::kWords;
    std::copy_n(&sequence[first], Twister::kWords, twister.words.begin());
    twister.used = end - first;
    return twister;
  }
}

}  // namespace

template <>
void DrawMask::run<kIsa>() const {
  const auto threshold = static_cast<uint64_t>(std::ceil(std::ldexp(probability, 53)));
  const Twister start = *twister;
  parallel_for(size, elements_per_thread(size), [&](int64_t begin, int64_t end) {
    const Twister after =
        draw_in_order(advanced(start, 2 * begin), threshold, end - begin, words + begin / 32);
    if (end == size) *twister = after;
  });
}

template <>
void ApplyMask::run<kIsa>() const {
  with_float_or_half(input.format, [this]<class Element> {
    parallel_for(size, kElementsPerTask, [this](int64_t begin, int64_t end) {
      for_each_vector(begin, end, [job = *this](int64_t i, int64_t count) {
        const Vec factor = keep_lanes(job.words[i >> 5] >> (i & 31), splat(job.scale));
        store(job.output.as<Element>() + i, load(job.input.as<Element>() + i, count) * factor,
              count);
      });
    });
  });
}

}  // namespace stoker::kernels
