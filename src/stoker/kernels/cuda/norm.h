#pragma once

// The gradients' norm. Its result stays on the GPU, where the update's kernel reads it.

#include <cmath>

#include "stoker/kernels/chunks.h"
#include "stoker/kernels/cuda/quads.h"
#include "stoker/kernels/cuda/thread_block.h"
#include "stoker/kernels/update.h"

namespace stoker::kernels::cuda {

inline constexpr int64_t kAllFinite = -1;

struct PartialSum {
  double sum = 0;
  int64_t not_finite = kAllFinite;  ///< The number of the last tensor that is not.
};

struct ClipResult {
  double norm = 0;
  double gradient_scale = 1;  ///< With clipping.
  int64_t not_finite = kAllFinite;
};

/// Gives one PartialSum for each block.
struct SumOfSquares {
  static constexpr int kThreads = 256;

  int64_t blocks() const { return list.chunks(); }

  template <class Real>
  STOKER_HOST_DEVICE static Real share_of(int thread, Array values, int64_t size) {
    return with_elements(values, [=](const auto* data) {
      Real sum = 0;
      for_each_quad<kThreads>(data, size, thread, [&](int64_t /*i*/, int /*count*/, Quad quad) {
        for (const Real value : quad.lanes) sum += value * value;
      });
      return sum;
    });
  }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t index) const {
    PartialSum total;
    list.for_each_part(index, [&](int tensor, int64_t begin, int64_t end) {
      const Array values = list.tensors[tensor].from(begin);
      const double part = block.reduce(Sum{}, [&](int thread) -> double {
        // Huge but finite gradients overflow a float, and should be clipped rather than skipped.
        const auto quick = share_of<float>(thread, values, end - begin);
        return std::isfinite(quick) ? quick : share_of<double>(thread, values, end - begin);
      });
      total.sum += part;
      if (!std::isfinite(part)) total.not_finite = first_number + tensor;
    });
    block.for_each_thread([&](int thread) {
      if (thread == 0) sums[index] = total;
    });
  }

  TensorList<Array, 120, 16384> list;
  int64_t first_number = 0;
  PartialSum* sums = nullptr;
};

/// Adds up the partial sums, and derives the clipping factor and whether to skip the update.
struct FinishNorm {
  static constexpr int kThreads = 1024;

  static int64_t blocks() { return 1; }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t /*index*/) const {
    const double sum = block.reduce(Sum{}, [&](int thread) {
      double own = 0;
      for (int64_t i = thread; i < count; i += kThreads) own += sums[i].sum;
      return own;
    });
    const int64_t not_finite = block.reduce(Max{}, [&](int thread) {
      int64_t own = kAllFinite;
      for (int64_t i = thread; i < count; i += kThreads) own = Max{}(own, sums[i].not_finite);
      return own;
    });
    block.for_each_thread([&](int thread) {
      const double norm = std::sqrt(sum) * gradient_scale;
      if (thread == 0)
        *clip_result = {norm, gradient_scale * clip_factor(norm, max_norm), not_finite};
    });
  }

  const PartialSum* sums = nullptr;
  int64_t count = 0;
  double gradient_scale = 1;
  double max_norm = 0;
  ClipResult* clip_result = nullptr;
};

/// Clips gradients in place, by torch's formula. It touches none that need no clipping.
struct ClipToNorm {
  static constexpr int kThreads = 256;

  int64_t blocks() const { return list.chunks(); }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t index) const {
    const float factor = max_norm / (*norm + 1e-6F);
    if (factor >= 1) return;
    list.for_each_part(index, [&](int tensor, int64_t begin, int64_t end) {
      float* const data = list.tensors[tensor] + begin;
      block.for_each_thread([&](int thread) {
        for_each_quad<kThreads>(data, end - begin, thread, [&](int64_t i, int count, Quad quad) {
          for (float& value : quad.lanes) value *= factor;
          store(data + i, quad, count);
        });
      });
    });
  }

  const float* norm = nullptr;
  float max_norm = 0;
  TensorList<float*, 120, 16384> list;
};

}  // namespace stoker::kernels::cuda
