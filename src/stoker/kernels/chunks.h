#pragma once

// The tensors of an update are laid end to end and cut into equal chunks, so that tasks are alike
// whatever the sizes. A chunk is a task on the CPU and a block of threads on a GPU.

#include <cstdint>

#include "stoker/kernels/job.h"
#include "stoker/kernels/low_precision_state.h"

namespace stoker::kernels {

/// Where a tensor lies in that row.
struct Extent {
  /// Each starts on a block of packed state, so that no chunk cuts one.
  constexpr Extent followed_by(int64_t next_size) const {
    return {(end() + kPackedBlock - 1) / kPackedBlock * kPackedBlock, next_size};
  }

  STOKER_HOST_DEVICE constexpr int64_t end() const { return start + size; }

  int64_t start = 0;
  int64_t size = 0;
};

/// Calls `work(tensor, begin, end)` for each part of a tensor that lies in [first, first + length).
template <class Work>
STOKER_HOST_DEVICE void for_each_part(const Extent* extents, int count, int64_t first,
                                      int64_t length, const Work& work) {
  int tensor = 0;
  for (int high = count; tensor < high;) {
    const int middle = (tensor + high) / 2;
    if (extents[middle].end() <= first) {
      tensor = middle + 1;
    } else {
      high = middle;
    }
  }
  for (; tensor < count && extents[tensor].start < first + length; ++tensor) {
    const Extent extent = extents[tensor];
    const int64_t end = extent.end() < first + length ? extent.end() : first + length;
    work(tensor, first > extent.start ? first - extent.start : 0, end - extent.start);
  }
}

/// The tensors of a CUDA launch. They travel among its arguments, so nothing is copied beforehand.
template <class Tensor, int Capacity, int64_t Chunk>
struct TensorList {
  bool is_full() const { return count == Capacity; }

  void add(const Tensor& tensor, int64_t size) {
    extents[count] = last().followed_by(size);
    tensors[count++] = tensor;
  }

  Extent last() const { return count == 0 ? Extent{} : extents[count - 1]; }
  int64_t chunks() const { return divide_up(last().end(), Chunk); }

  template <class Work>
  STOKER_HOST_DEVICE void for_each_part(int64_t chunk, const Work& work) const {
    kernels::for_each_part(extents, count, chunk * Chunk, Chunk, work);
  }

  Extent extents[Capacity];
  Tensor tensors[Capacity];
  int count = 0;
};

}  // namespace stoker::kernels
