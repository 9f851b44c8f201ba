#pragma once

#include <algorithm>
#include <utility>

#include "stoker/kernels/cpu/block_cursor.h"
#include "stoker/kernels/cpu/tile.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Packs a matrix into contiguous fp32 panels of `width` columns, a little at a time.
///
/// Packing is bound by the memory's latency, and multiplying by arithmetic. Calling `advance`
/// between tiles hides the one behind the other: each call copies what the last one prefetched.
class Packer {
 public:
  Packer() = default;

  /// The work is spread over `calls` calls of `advance`.
  Packer(Operand from, int64_t depth, int64_t columns, int64_t width, float* to, int64_t calls)
      : from_(from),
        depth_(depth),
        columns_(columns),
        width_(width),
        to_(to),
        runs_(divide_up(depth, kRun)),
        pieces_(by_rows() ? depth : divide_up(columns, kLanes) * runs_),
        pieces_per_call_(divide_up(pieces_, std::max<int64_t>(calls - 1, 1))) {}

  void advance() {
    if (copied_ == pieces_) return;
    copy_up_to(fetched_);
    fetch_up_to(fetched_ + pieces_per_call_);
  }

  void finish() {
    const int64_t lead = by_rows() ? 8 : 1;
    while (copied_ < pieces_) {
      fetch_up_to(copied_ + 2 * lead);
      copy_up_to(std::min(pieces_, copied_ + lead));
    }
  }

 private:
  /// A piece is one row if rows are contiguous, and else this many rows of `kLanes` columns.
  static constexpr int64_t kRun = 64;

  bool by_rows() const { return from_.column_stride == 1; }

  static void fetch(const Operand& start, int64_t stride, int64_t runs, int64_t count) {
    if (start.blocks) return prefetch(*start.blocks, start.first, stride, runs, count);
    const int64_t bytes = bytes_of(start.values.format);
    prefetch(start.values.as<char>(), stride * bytes, runs, count * bytes);
  }

  void fetch_up_to(int64_t end) {
    end = std::clamp(end, fetched_, pieces_);
    const int64_t begin = std::exchange(fetched_, end);
    if (by_rows()) return fetch(from_.from(begin, 0), from_.row_stride, end - begin, columns_);
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t top = piece % runs_ * kRun;
      const int64_t left = piece / runs_ * kLanes;
      fetch(from_.from(top, left), from_.column_stride, std::min(kLanes, columns_ - left),
            std::min(kRun, depth_ - top));
    }
  }

  void copy_up_to(int64_t end) {
    const int64_t begin = std::exchange(copied_, end);
    if (by_rows()) {
      for (int64_t left = 0; left < columns_; left += width_) {
        pack(from_.from(begin, left), end - begin, std::min(width_, columns_ - left),
             to_ + left * depth_ + begin * width_, width_);
      }
      return;
    }
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t top = piece % runs_ * kRun;
      const int64_t left = piece / runs_ * kLanes;
      pack(from_.from(top, left), std::min(kRun, depth_ - top), std::min(kLanes, columns_ - left),
           to_ + (left - left % width_) * depth_ + top * width_ + left % width_, width_);
    }
  }

  Operand from_;
  int64_t depth_ = 0;
  int64_t columns_ = 0;
  int64_t width_ = 0;
  float* to_ = nullptr;
  int64_t runs_ = 0;
  int64_t pieces_ = 0;
  int64_t pieces_per_call_ = 0;
  int64_t fetched_ = 0;
  int64_t copied_ = 0;
};

}  // namespace stoker::kernels::inline STOKER_ISA
