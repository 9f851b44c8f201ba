#pragma once

// The instructions of bf16_instructions.h on plain vectors, so that any CPU can test the code
// around them. Sums are taken in the hardware's order.

#include "stoker/kernels/cpu/bf16_instructions.h"

namespace stoker::kernels::inline STOKER_ISA {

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
