#pragma once

#include <cstdint>

#include "stoker/kernels/format.h"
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

}  // namespace stoker::kernels
