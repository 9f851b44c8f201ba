#pragma once

// Q8_0 and NF4 blocks to floats in one pass, where torch's ops take seven.

#include "stoker/kernels/cuda/quads.h"
#include "stoker/kernels/quantize.h"

namespace stoker::kernels::cuda {

/// The level of a code from `First` to `First + Count`. A table would lie in constant memory, which
/// a warp reads one address at a time.
template <int First = 0, int Count = 16>
STOKER_HOST_DEVICE float nf4_level(int code) {
  if constexpr (Count == 1) {
    constexpr float kLevel = kNf4Levels[First];
    return kLevel;
  } else {
    const float low = nf4_level<First, Count / 2>(code);
    const float high = nf4_level<First + Count / 2, Count / 2>(code);
    return (code & Count / 2) != 0 ? high : low;
  }
}

/// Writes `size` values, from number `first` on.
struct Dequantize {
  static constexpr int kThreads = 256;
  static constexpr int64_t kChunk = int64_t{4} * kThreads * kQuad;

  int64_t blocks() const { return divide_up(size, kChunk); }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t chunk) const {
    block.for_each_thread([&](int thread) {
      for (int offset = thread * kQuad; offset < kChunk; offset += kThreads * kQuad) {
        const int64_t index = chunk * kChunk + offset;
        const int count = lanes_before(index, size);
        Quad values{};
        for (int lane = 0; lane < kQuad; ++lane) {
          if (lane < count) values[lane] = value_at(first + index + lane);
        }
        store(output, index, values, count);
      }
    });
  }

  STOKER_HOST_DEVICE float value_at(uint64_t index) const {
    if (input.format == BlockFormat::q8_0) {
      const float scale =
          static_cast<const c10::Half*>(input.scales)[index / block_size(BlockFormat::q8_0)];
      return static_cast<float>(static_cast<const int8_t*>(input.codes)[index]) * scale;
    }
    const int pair = static_cast<const uint8_t*>(input.codes)[index / 2];
    return nf4_level(index % 2 == 0 ? pair >> 4 : pair) *
           static_cast<const float*>(input.scales)[index / block_size(BlockFormat::nf4)];
  }

  QuantizedBlocks input;
  int64_t first = 0;
  int64_t size = 0;
  MutableArray output;
};

}  // namespace stoker::kernels::cuda
