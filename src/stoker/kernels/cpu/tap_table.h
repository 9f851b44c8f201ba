#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "stoker/kernels/convolution.h"
#include "stoker/kernels/cpu/simd.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Some of a convolution's pixels, rows, tiles or channels.
struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }

  static Range chunk(int64_t index, int64_t size, int64_t total) {
    return {index * size, std::min(size, total - index * size)};
  }

  /// One of `shares` that differ by at most 1.
  static Range share(int64_t index, int64_t shares, int64_t total) {
    const int64_t first = total * index / shares;
    return {first, total * (index + 1) / shares - first};
  }
};

/// The outputs for which a tap is inside the input.
inline Range outputs_reading(const Axis& axis, int64_t tap) {
  const int64_t offset = tap * axis.dilation - axis.padding;
  const auto outputs_before = [&](int64_t input) {
    return std::min(divide_up(std::max<int64_t>(input - offset, 0), axis.stride), axis.output);
  };
  return {outputs_before(0), outputs_before(axis.input) - outputs_before(0)};
}

/// For each position on one side of an axis, the positions on the other side that a tap joins it
/// to. Padding, stride and dilation are all resolved here, so loops over entries need no bounds
/// checks.
class TapTable {
 public:
  struct Entry {
    int64_t position;
    int64_t tap;
  };

  static TapTable of_outputs(const Axis& axis) {
    return {axis.output, axis.kernel, axis.input, [&](int64_t output, int64_t tap) {
              return output * axis.stride - axis.padding + tap * axis.dilation;
            }};
  }

  static TapTable of_inputs(const Axis& axis) {
    return {axis.input, axis.kernel, axis.output, [&](int64_t input, int64_t tap) -> int64_t {
              const int64_t strides = input + axis.padding - tap * axis.dilation;
              return strides % axis.stride == 0 ? strides / axis.stride : -1;
            }};
  }

  std::span<const Entry> operator[](int64_t position) const {
    return {entries_.data() + starts_[position], entries_.data() + starts_[position + 1]};
  }

  /// Whether `count` positions in a row all have entries, and for the same taps.
  bool are_alike(int64_t first, int64_t count) const {
    const std::span<const Entry> model = (*this)[first];
    if (model.empty()) return false;
    for (int64_t position = first + 1; position < first + count; ++position) {
      const std::span<const Entry> entries = (*this)[position];
      if (entries.size() != model.size() || entries[0].tap != model[0].tap) return false;
    }
    return true;
  }

 private:
  TapTable(int64_t positions, int64_t taps, int64_t others, const auto& other_of) : starts_{0} {
    for (int64_t position = 0; position < positions; ++position) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t other = other_of(position, tap);
        if (other >= 0 && other < others) entries_.push_back({other, tap});
      }
      starts_.push_back(entries_.size());
    }
  }

  std::vector<size_t> starts_;
  std::vector<Entry> entries_;
};

template <int Vectors>
struct VectorCount {};

/// Calls `body(first, VectorCount<Vectors>, count)` on the channels in runs of up to four vectors,
/// which give the multipliers independent sums. `count` is the lanes of each vector.
[[gnu::always_inline, gnu::flatten]] inline void for_each_run(Range channels, const auto& body) {
  int64_t first = channels.first;
  for (; first + 4 * kLanes <= channels.end(); first += 4 * kLanes) {
    body(first, VectorCount<4>{}, kLanes);
  }
  if (first + 2 * kLanes <= channels.end()) {
    body(first, VectorCount<2>{}, kLanes);
    first += 2 * kLanes;
  }
  for_each_vector(first, channels.end(),
                  [&](int64_t i, int64_t count) { body(i, VectorCount<1>{}, count); });
}

}  // namespace stoker::kernels::inline STOKER_ISA
