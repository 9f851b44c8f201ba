#pragma once

#include "stoker/kernels/cpu/simd.h"

namespace stoker::kernels::inline STOKER_ISA {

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
