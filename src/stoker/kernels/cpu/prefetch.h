#pragma once

// Software prefetch, spread over the arithmetic that it is to overlap.

#include <algorithm>
#include <array>
#include <cstddef>

#include "stoker/kernels/cpu/simd.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Cache lines that later tiles will need. A tile asks for them one at a time as it multiplies.
/// In a burst, they would take all of the core's fill buffers, and its own loads would wait.
class PrefetchQueue {
 public:
  static constexpr int64_t kLine = 64;

  /// Adds `lines` lines from each of `runs` places, which `start_of(run)` gives.
  void add(int64_t runs, int64_t lines, const auto& start_of) {
    Addresses offsets{};
    for (int64_t i = 0; i < kWidth; ++i) offsets[i] = i * kLine;
    int64_t count = count_;
    for (int64_t run = 0; run < runs; ++run) {
      const auto* const start = reinterpret_cast<const char*>(start_of(run));
      if (count + lines > kCapacity) {
        prefetch(start, 0, 1, lines * kLine);
        continue;
      }
      Addresses addresses = offsets + std::bit_cast<uintptr_t>(start);
      for (int64_t line = 0; line < lines; line += kWidth, addresses += kWidth * kLine) {
        std::memcpy(static_cast<void*>(&lines_[count + line]), &addresses, sizeof addresses);
      }
      count += lines;
    }
    count_ = count;
  }

  /// Asks at once for all but `count` of them.
  void fetch_down_to(int64_t count) {
    for (int64_t number = count; number < count_; ++number) fetch_number(number);
    count_ = std::min(count_, count);
  }

  int64_t size() const { return count_; }
  void fetch_number(int64_t number) const { __builtin_prefetch(lines_[number], 0, 2); }
  void clear() { count_ = 0; }

 private:
  using Addresses [[gnu::vector_size(kLanes * 4)]] = uintptr_t;
  static constexpr int64_t kWidth = kLanes / 2;
  static constexpr int64_t kCapacity = 768;

  std::array<const char*, kCapacity + kWidth> lines_{};
  int64_t count_ = 0;
};

/// How many lines hold each of the runs of `bytes` that lie `stride` bytes apart from `start` on.
inline int64_t lines_of(const void* start, int64_t stride, int64_t bytes) {
  const bool is_aligned = (std::bit_cast<uintptr_t>(start) | stride) % PrefetchQueue::kLine == 0;
  return divide_up(bytes, PrefetchQueue::kLine) + (is_aligned ? 0 : 1);
}

/// A kernel that passes over a row several times would leave memory idle through most of them. So
/// a pass over cached values asks for those of a later pass.
template <class Element>
class RowPrefetch {
 public:
  /// Asks for nothing if `row` is null, or is too long to stay in the cache.
  RowPrefetch(const Element* row, int64_t size) : row_(size <= kLongestRow ? row : nullptr) {}

  [[gnu::always_inline]] void operator()(int64_t index) const {
    if (row_) __builtin_prefetch(row_ + index);
  }

 private:
  static constexpr int64_t kLongestRow = 16384;

  const Element* row_;
};

/// For the row after the one at `values`, which is number `row` of `job`.
template <class Element>
RowPrefetch<Element> prefetch_after(const Element* values, const auto& job, int64_t row) {
  return {row + 1 < job.rows ? values + job.columns : nullptr, job.columns};
}

}  // namespace stoker::kernels::inline STOKER_ISA
