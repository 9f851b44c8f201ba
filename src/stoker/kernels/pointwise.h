#pragma once

#include <array>
#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

enum class Activation : std::uint8_t { gelu, gelu_tanh, silu };

/// output = f(input), or with `gradient`, output = gradient * f'(input).
struct Activate {
  Activation function = Activation::gelu;
  int64_t size = 0;
  Array input;  ///< All three are f32, bf16 or f16 alike.
  Array gradient;
  MutableArray output;

  template <Isa>
  void run() const;
};

/// output = left + right, left * right or tanh(right), in fp32 arithmetic. `right` is bf16 or f16,
/// and the other two are both of that format or both f32. The output may be one of the operands.
struct Pointwise {
  enum class Operation : std::uint8_t { add, multiply, tanh };

  /// One value for each dimension, innermost first.
  using Dims = std::array<int64_t, 4>;

  /// Strides count elements. The first is 1, and the others are 0 where an operand is broadcast.
  template <class Values>
  struct Strided {
    Values values;
    Dims strides{};
  };

  Operation operation = Operation::add;
  Dims sizes{1, 1, 1, 1};
  Strided<MutableArray> output;
  Strided<Array> left;  ///< Null for `number`.
  Strided<Array> right;
  float number = 0;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
