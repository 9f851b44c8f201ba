#pragma once

// The passes over channels-last memory that BatchNorm and GroupNorm are made of. A tensor is
// `samples` x `rows` x `channels`, and a per-channel array is `samples` x `channels`.
// The tensors of a pass are f32, bf16 or f16 alike.

#include <cstdint>

#include "stoker/kernels/format.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels {

struct ChannelShape {
  int64_t samples = 0;
  int64_t rows = 0;
  int64_t channels = 0;
};

/// Without `gradient`: first = the mean of x, and second = the sum of (x - mean)^2.
/// With it: first = the sum of dy, and second = the sum of dy (x - centre).
struct ChannelSums {
  ChannelShape shape;
  Array input;
  Array gradient;
  const float* centres = nullptr;
  double* first = nullptr;
  double* second = nullptr;

  template <Isa>
  void run() const;
};

/// output = (x - centre) input_scale + dy gradient_scale + shift. The gradient may be null.
struct ChannelAffine {
  ChannelShape shape;
  Array input;
  Array gradient;
  const float* centres = nullptr;
  const float* input_scales = nullptr;
  const float* gradient_scales = nullptr;
  const float* shifts = nullptr;
  MutableArray output;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
