#pragma once

// A mask has a bit for each element that is kept: bit i % 32 of word i / 32.

#include <cstdint>

#include "stoker/kernels/job.h"
#include "stoker/kernels/twister.h"

namespace stoker::kernels {

/// Draws as torch's `bernoulli_` does, and leaves `twister` as that would. Each element takes two
/// numbers, high half first, and is kept if their low 53 bits are a fraction below `probability`.
struct DrawMask {
  Twister* twister = nullptr;
  double probability = 0;
  int64_t size = 0;  ///< Above zero.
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
