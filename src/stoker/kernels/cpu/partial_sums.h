#pragma once

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {

/// total = the sum of `parts` arrays of `size` floats that lie `stride` apart, added in their
/// order. `total` may be the first of them.
template <class Element>
void add_parts(const float* first, int64_t parts, int64_t stride, int64_t size, Element* total) {
  // The threads are awake, so the tasks may be small.
  const int64_t grain = round_up(divide_up(kElementsPerTask / 4, parts), 16);
  parallel_for(size, grain, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, int64_t count) {
      Vec sum{};
      for (int64_t part = 0; part < parts; ++part) sum += load(first + part * stride + i, count);
      store(total + i, sum, count);
    });
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
