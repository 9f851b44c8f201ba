#pragma once

#include "stoker/kernels/chunks.h"
#include "stoker/kernels/job.h"

namespace stoker::kernels::cuda {

/// The tensors of one launch. They travel among its arguments, so nothing is copied beforehand.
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

}  // namespace stoker::kernels::cuda
