#pragma once

// MT19937, the generator behind torch's random ops on a CPU, and how to jump ahead in its sequence.
//
// The sequence is linear over GF(2). If t^n is the sum of some powers t^i modulo its characteristic
// polynomial, then word k + n is the sum of the words k + i. See Haramoto, Matsumoto, Nishimura,
// Panneton and L'Ecuyer, "Efficient Jump Ahead for F2-Linear Random Number Generators".

#include <array>
#include <cstdint>

#include "stoker/hardware/cpu.h"

namespace stoker::kernels {

/// A place in the sequence. Word k + kWords is made from words k, k + 1 and k + kMiddle.
struct Twister {
  static constexpr int64_t kWords = 624;
  static constexpr int64_t kMiddle = 397;
  static constexpr uint32_t kMatrix = 0x9908b0df;

  std::array<uint32_t, kWords> words{};
  int64_t used = kWords;  ///< How many of `words` have been drawn.
};

/// Runs `words` on, a whole state at a time, until their second and third are `mark`. They stay as
/// they are if that is not among the next `most_states`.
struct FindState {
  std::array<uint32_t, Twister::kWords>* words = nullptr;
  std::array<uint32_t, 2> mark{};
  int64_t most_states = 0;
  bool* is_found = nullptr;

  template <Isa>
  void run() const;
};

/// Bit i % 64 of element i / 64 is the coefficient of t^i.
using JumpPolynomial = std::array<uint64_t, Twister::kWords / 2>;

/// The polynomial that jumps over `distance` words. It takes milliseconds, and so is kept.
const JumpPolynomial& jump_polynomial(int64_t distance);

}  // namespace stoker::kernels
