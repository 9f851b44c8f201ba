#include <limits>
#include <stdexcept>

#include "stoker/kernels/cpu/bf16_instructions.h"
#include "stoker/kernels/cpu/shuffle.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

Vec flushed(Vec value) {
  return abs(value) < std::numeric_limits<float>::min() ? from_bits(bits_of(value) & 0x80000000U)
                                                        : value;
}

Vec first_of_pairs(Words pairs) { return flushed(from_bits(pairs << 16)); }
Vec second_of_pairs(Words pairs) { return flushed(from_bits(pairs & 0xffff0000U)); }

using Register = std::array<std::array<float, kAmxSide>, kAmxSide>;

struct AmxState {
  alignas(64) std::array<Register, 8> registers;
  bool is_configured;
};

thread_local AmxState amx_state;

Register& amx_register(int number) {
  if (!amx_state.is_configured) throw std::logic_error("AMX is used, but not configured");
  return amx_state.registers[number];
}

struct Unpaired {
  explicit Unpaired(const Register& pairs) {
    for (int64_t row = 0; row < kAmxSide; ++row) {
      for (int64_t i = 0; i < kAmxSide; i += kLanes) {
        const Words words = bits_of(load(&pairs[row][i]));
        store(&even[row][i], first_of_pairs(words));
        store(&odd[row][i], second_of_pairs(words));
      }
    }
  }

  alignas(64) Register even, odd;
};

/// One chain over the even depths and one over the odd. Only a chain's end is flushed to zero.
void add_chains(Register& sums, const Unpaired& a, const Unpaired& b) {
  constexpr int kTogether = 4;
  for (int64_t i = 0; i < kAmxSide; i += kLanes) {
    for (int64_t top = 0; top < kAmxSide; top += kTogether) {
      std::array<Vec, kTogether> even{};
      std::array<Vec, kTogether> odd{};
      for (int64_t k = 0; k < kAmxSide; ++k) {
#pragma GCC unroll 4
        for (int row = 0; row < kTogether; ++row) {
          even[row] += a.even[top + row][k] * load(&b.even[k][i]);
          odd[row] += a.odd[top + row][k] * load(&b.odd[k][i]);
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < kTogether; ++row) {
        float* const sum = &sums[top + row][i];
        store(sum, flushed(load(sum) + flushed(flushed(even[row]) + flushed(odd[row]))));
      }
    }
  }
}

}  // namespace

Vec SoftwareBf16::round(Vec first, Vec second) {
  const auto [even, odd] = unzip(Bf16::round(flushed(first)), Bf16::round(flushed(second)));
  return from_bits(bits_of(even) >> 16 | bits_of(odd));
}

Vec SoftwareBf16::multiply_add(Vec sums, float a, Vec b) {
  const Words factors = Words{} + std::bit_cast<uint32_t>(a);
  sums = flushed(sums + second_of_pairs(factors) * second_of_pairs(bits_of(b)));
  return flushed(sums + first_of_pairs(factors) * first_of_pairs(bits_of(b)));
}

void SoftwareAmx::configure() { amx_state = {.registers = {}, .is_configured = true}; }

void SoftwareAmx::release() { amx_state.is_configured = false; }

void SoftwareAmx::zero(int number) { amx_register(number) = {}; }

void SoftwareAmx::load(int number, const float* from, int64_t stride) {
  for (auto& row : amx_register(number)) {
    std::memcpy(row.data(), from, sizeof row);
    from += stride;
  }
}

void SoftwareAmx::store(int number, float* to, int64_t stride) {
  for (const auto& row : amx_register(number)) {
    std::memcpy(to, row.data(), sizeof row);
    to += stride;
  }
}

void SoftwareAmx::multiply_add(int sums, int a, int b) {
  add_chains(amx_register(sums), Unpaired(amx_register(a)), Unpaired(amx_register(b)));
}

}  // namespace stoker::kernels::inline STOKER_ISA
