#pragma once

// x86's instructions for bf16. All of them take a subnormal number for zero, and give none.
//
// They are assembly, so that one build of the kernels serves CPUs with and without them. Besides,
// GCC's intrinsics for AMX do not declare all the memory that they read.

#include <array>

#include "stoker/kernels/cpu/simd.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Each of AMX's eight registers is used as a square of words.
inline constexpr int64_t kAmxSide = 16;

#ifdef STOKER_AVX512

struct Avx512Bf16 {
  /// The values of `first` and then of `second`, rounded to nearest even, two to a word.
  static Vec round(Vec first, Vec second) {
    Vec pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
  }

  static Vec multiply_add(Vec sums, float a, Vec b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(Words{} + std::bit_cast<uint32_t>(a)), "v"(b));
    return sums;
  }
};

struct Amx {
  /// Others, such as oneDNN, give the registers other shapes on the same thread.
  static void configure() {
    struct alignas(64) Configuration {
      uint8_t palette = 1;
      std::array<uint8_t, 15> reserved{};
      std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kSquares;
    asm volatile("ldtilecfg %0" : : "m"(kSquares));
  }

  /// Until then, each switch of threads saves the registers.
  static void release() { asm volatile("tilerelease"); }

  template <int Register>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Register));
  }

  template <int Register>
  static void load(const float* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(4 * stride), "i"(Register)
                 : "memory");
  }

  /// A load that leaves the L1 cache to the other operand.
  template <int Register>
  static void stream(const float* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(4 * stride), "i"(Register)
                 : "memory");
  }

  template <int Register>
  static void store(float* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(4 * stride), "i"(Register)
                 : "memory");
  }

  template <int Sums, int A, int B>
  static void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  }
};

#endif

// The same instructions on plain vectors, so that any CPU can test the code
// around them. Sums are taken in the hardware's order.

struct SoftwareBf16 {
  static Vec round(Vec first, Vec second);
  static Vec multiply_add(Vec sums, float a, Vec b);
};

/// Throws std::logic_error where the hardware would fault: if it is used and not configured.
class SoftwareAmx {
 public:
  static void configure();
  static void release();

  template <int Register>
  static void zero() {
    zero(Register);
  }

  template <int Register>
  static void load(const float* from, int64_t stride) {
    load(Register, from, stride);
  }

  template <int Register>
  static void stream(const float* from, int64_t stride) {
    load(Register, from, stride);
  }

  template <int Register>
  static void store(float* to, int64_t stride) {
    store(Register, to, stride);
  }

  template <int Sums, int A, int B>
  static void multiply_add() {
    multiply_add(Sums, A, B);
  }

 private:
  static void zero(int number);
  static void load(int number, const float* from, int64_t stride);
  static void store(int number, float* to, int64_t stride);
  static void multiply_add(int sums, int a, int b);
};

}  // namespace stoker::kernels::inline STOKER_ISA
