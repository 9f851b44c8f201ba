#pragma once

#include "stoker/kernels/cpu/tile.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Packs an operand for a tile, a little at a time.
///
/// Packing is bound by the memory's latency, and multiplying by arithmetic. Calling `advance`
/// between tiles hides the one behind the other: each call copies what the last tile fetched.
class Packer {
 public:
  Packer() = default;

  /// The work is spread over `calls` of `advance`. If `sums` is not null, each run is added to it
  /// while it is at hand.
  Packer(const Tile& tile, const Runs& from, const Panels& to, int64_t calls, float* sums);

  void advance(PrefetchQueue& ahead) {
    if (copied_ == chunks_) return;
    copy_up_to(fetched_);
    fetch_up_to(++calls_ * pace_ >> 16, ahead);
  }

  void finish(PrefetchQueue& ahead);

 private:
  bool transposes() const { return from_.is_along_depth != to_.is_along_depth; }

  /// Calls `work(rows, columns)` for the rectangles of words that these chunks make up.
  void for_each_rectangle(Interval chunks, const auto& work) const;

  /// The values that a rectangle of words is made from.
  Runs runs_of(Interval rows, Interval columns) const;

  void fetch_up_to(int64_t end, PrefetchQueue& ahead);
  void copy_up_to(int64_t end);

  const Tile* tile_ = nullptr;
  Runs from_;
  Panels to_;
  float* sums_ = nullptr;
  int64_t height_ = 0;
  int64_t width_ = 0;
  int64_t chunks_ = 0;
  int64_t pace_ = 0;  ///< Chunks for each call, with 16 binary places.
  int64_t calls_ = 0;
  int64_t fetched_ = 0;
  int64_t copied_ = 0;
};

}  // namespace stoker::kernels::inline STOKER_ISA
