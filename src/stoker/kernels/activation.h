#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

enum class Activation : std::uint8_t { gelu, gelu_tanh, silu };

/// output = f(input), or with `gradient`, output = gradient * f'(input).
struct Activate {
  Activation function = Activation::gelu;
  int64_t size = 0;
  const float* input = nullptr;
  const float* gradient = nullptr;
  float* output = nullptr;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
