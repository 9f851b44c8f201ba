#pragma once

#include <cstdint>

#include "stoker/kernels/job.h"

namespace stoker::kernels {

/// A map of live blocks has one byte for each so many elements of a gradient. Where the byte is
/// zero, so are the elements, and nobody need read them.
inline constexpr int64_t kLiveBlock = 64;

/// table[indices[i]] += weights[i] values[sources[i]], for each term i.
///
/// The terms of a row are summed in their own order, from zero, and then added to it. So the bits
/// are those of one thread that makes a dense sum and adds that. Counts are below 2^32.
struct SumByIndex {
  int64_t terms = 0;
  const int64_t* indices = nullptr;  ///< From -rows up to rows; a negative one counts from the end.
  const int64_t* sources = nullptr;  ///< Null if term i takes row i of the values.
  const float* weights = nullptr;    ///< Null for ones.
  const float* values = nullptr;
  int64_t value_stride = 0;
  int64_t padding_row = -1;  ///< Gets nothing.
  bool takes_mean = false;   ///< Whether terms are weighted by one over their row's count instead.
  int64_t rows = 0;
  int64_t width = 0;
  float* table = nullptr;
  uint8_t* live_blocks = nullptr;  ///< If not null, those that are written are marked there.

  template <Isa>
  void run() const;
};

}  // namespace stoker::kernels
