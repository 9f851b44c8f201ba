#include <algorithm>
#include <array>
#include <atomic>

#include "stoker/kernels/attention.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// The largest bias that hides a key from this query. No score makes up for such a difference.
float hiding_bias(const float* row, int64_t keys) {
  constexpr float kOrdinary = -1e30F;
  constexpr float kNextToLowest = -3e38F;
  return row[0] > kOrdinary || largest(row, keys) > kOrdinary ? kNextToLowest : -kInfinity;
}

/// Returns whether a visible key has a bias.
bool read_block(const ReadMask& job, int64_t first_row, int64_t rows, uint64_t* visible) {
  const int64_t keys = job.keys;
  std::array<float, kQueryBlock> limits{};
  for (int64_t row = 0; job.bias && row < rows; ++row) {
    limits[row] = hiding_bias(job.bias + (first_row + row) * keys, keys);
  }
  Words bias_bits{};
  for_each_vector(0, keys, [&](int64_t key, int64_t count) {
    std::array<Words, 2> halves{};
    for (int64_t top = 0; top < rows; top += 32) {
      Words bits{};
      for (int64_t row = top; row < std::min(rows, top + 32); ++row) {
        const int64_t at = (first_row + row) * keys + key;
        const Words bit = Words{} + (1U << (row - top));
        if (job.flags) {
          bits |= load_codes(job.flags + at, count) != 0 ? bit : Words{};
        } else {
          const Vec bias = load(job.bias + at, count);
          bits |= bias <= limits[row] ? Words{} : bit;
          bias_bits |= bias <= limits[row] ? Words{} : bits_of(bias);
        }
      }
      halves[top / 32] = bits;
    }
    for (int64_t lane = 0; lane < count; ++lane) {
      const uint64_t word = uint64_t{halves[1][lane]} << 32 | halves[0][lane];
      visible[key + lane] = job.queries == 1 ? 0 - word : word;
    }
  });
  return !is_zero(from_bits(bias_bits));
}

}  // namespace

template <>
void ReadMask::run<kIsa>() const {
  const int64_t blocks = divide_up(queries, kQueryBlock);
  std::atomic<bool> is_biased = false;
  for_each_row(matrices * blocks, std::min(queries, kQueryBlock) * keys, [&](int64_t number) {
    const int64_t top = number % blocks * kQueryBlock;
    const int64_t rows = std::min(kQueryBlock, queries - top);
    if (read_block(*this, number / blocks * queries + top, rows, visible + number * keys)) {
      is_biased.store(true, std::memory_order_relaxed);
    }
  });
  *has_bias = is_biased;
}

}  // namespace stoker::kernels
