#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// An endless row of random bits, each set with the same probability. Bit i of the row is bit
/// i % 32 of word i / 32, and is the same on every CPU.
///
/// Word w is made from the Philox4x32-10 blocks with key `seed` and counters (w, 0) to (w, 5).
/// Their 24 words give each of the 32 bits a 24-bit number, least significant digit first, and the
/// bit is set if that number's complement is below `threshold`.
struct RandomBits {
  static constexpr int kDigits = 24;

  uint64_t seed = 0;
  uint32_t threshold = 0;  ///< The probability times 2^24, below 2^24.
};

/// Writes words [0, count) of `bits`.
struct DrawMask {
  RandomBits bits;
  int64_t count = 0;
  uint32_t* words = nullptr;

  template <Isa>
  void run() const;
};

/// output[i] = input[i] * (bit i of `words` ? scale : 0). A dropped NaN stays NaN, as in torch.
struct ApplyMask {
  int64_t size = 0;
  Array input;  ///< f32, bf16 or f16, as the output is.
  const uint32_t* words = nullptr;
  float scale = 1;
  MutableArray output;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
