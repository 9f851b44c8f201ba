#pragma once

// The patches of a contiguous sequence, channels x length. They have a row for each channel and
// tap, and a column for each output, so that a matmul takes torch's weights and gives torch's
// layout.

#include "stoker/kernels/convolution.h"

namespace stoker::kernels {

struct GatherSequence {
  Axis axis;
  int64_t channels = 0;
  Array sequence;
  MutableArray patches;  ///< In the same format.

  template <Isa>
  void run() const;
};

/// The transpose of that: each input becomes the sum of its places in the patches.
struct SumSequence {
  Axis axis;
  int64_t channels = 0;
  const float* patches = nullptr;
  MutableArray sequence;

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
