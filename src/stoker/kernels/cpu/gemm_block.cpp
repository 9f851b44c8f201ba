// A thread goes through its block in stages. A stage is a part of b, packed into the thread's L2
// cache, with all the block's rows of a run past it in bands. Whatever the next band and the next
// stage need is fetched meanwhile.

#include "stoker/kernels/cpu/gemm_block.h"

#include <algorithm>
#include <utility>

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/packer.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

// Two stages fit the smallest L2 cache that is usual with this instruction set.
constexpr int64_t kStageWords = (kIsa == Isa::avx512 ? 384 : 192) * 1024 / sizeof(float);
constexpr int64_t kWordsPerStep = 32 * 1024;
constexpr int64_t kMinStripRows = 48;
constexpr int64_t kStripWords = 24 * 1024;
constexpr int64_t kSumsOffset = 2 * (kStageWords + kStripWords);
constexpr int64_t kSumsFloats = kWorkspaceFloats - kSumsOffset;

class Stages {
 public:
  explicit Stages(const GemmBlock& block)
      : block_(block),
        tile_(*block.tile),
        use_(tile_),
        slice_(round_up(divide_up(block.depth, divide_up(block.depth, tile_.max_depth)),
                        tile_.depth_unit)),
        slices_(divide_up(block.depth, slice_)),
        strip_rows_(round_up(kMinStripRows, tile_.rows)),
        // The extra line spreads a band's rows over the cache's sets.
        strip_stride_(tile_.parts * tile_.words(tile_.max_depth) + 16) {
    const int64_t words = tile_.parts * tile_.words(slice_);
    int64_t most = kStageWords / words;
    if (rounds_c()) most = std::min(most, kSumsFloats / (slices_ == 1 ? tile_.rows : block.rows));
    const int64_t panels = divide_up(block.columns, tile_.columns);
    width_ = divide_up(panels, divide_up(panels, most / tile_.columns)) * tile_.columns;
    step_ = round_up(divide_up(kWordsPerStep, words), tile_.columns);
    count_ = divide_up(block.columns, width_) * slices_;
  }

  /// Sums that wait in this thread's workspace are out of the others' reach.
  void run_shared(WorkStealing& stealing) {
    if (!rounds_c() || slices_ == 1) stealing.open(count_, strip_rows_, block_.rows);
    run_last(count_, stealing);
  }

  void run_last(int64_t stages, WorkStealing& stealing) {
    next_b_ = b_packer(stage(count_ - stages), 1);
    if (packs_a()) next_a_ = a_packer(stage(count_ - stages), 0, 1);
    for (; stages > 0; --stages) {
      block_.rows = stealing.claim(stages, strip_rows_, block_.rows);
      next_b_.finish(ahead_);
      std::swap(panels_, next_panels_);
      const Stage now = stage(count_ - stages);
      const bool is_last = stages == 1;
      const Stage next = is_last ? now : stage(count_ - stages + 1);
      next_b_ = is_last ? Packer() : b_packer(next, advances_in(now, block_.rows));
      Band band = first_band(now);
      for (int64_t top = 0; top < block_.rows; top += strip_rows_) {
        // With the next strip, if that is packed meanwhile.
        block_.rows = stealing.claim(stages, top + (packs_a() ? 2 : 1) * strip_rows_, block_.rows);
        const int64_t end = std::min(top + strip_rows_, block_.rows);
        if (packs_a()) {
          next_a_.finish(ahead_);
          std::swap(strip_, next_strip_);
          const int64_t calls = advances_in(now, end - top);
          next_a_ = end < block_.rows ? a_packer(now, end, calls)
                    : is_last         ? Packer()
                                      : a_packer(next, 0, calls);
        }
        for (int64_t row = top; row < end; row += tile_.rows, move_down(band)) {
          band.rows = std::min(tile_.rows, end - row);
          band.a = rows_of_a(now, row, row - top);
          run_band(band, now, next, row);
        }
      }
    }
  }

 private:
  struct Stage {
    int64_t front, depth;
    int64_t words;  ///< The depth once it is packed.
    int64_t left, columns;
    int64_t rows_per_step;  ///< Of the next band's rows, how many are fetched in a step.
  };

  bool is_a_transposed() const { return block_.a.column_stride != 1; }
  bool interleaves_a() const { return is_a_transposed() && tile_.takes_floats(); }
  bool rounds_c() const { return block_.c.format != Format::f32; }
  bool packs_a() const {
    return is_a_transposed() || block_.a.values.format != Format::f32 || !tile_.takes_floats();
  }

  Stage stage(int64_t index) const {
    const int64_t front = index % slices_ * slice_;
    const int64_t depth = std::min(slice_, block_.depth - front);
    const int64_t left = index / slices_ * width_;
    const int64_t columns = std::min(width_, block_.columns - left);
    return {front, depth,   tile_.words(depth),
            left,  columns, divide_up(tile_.rows, divide_up(columns, step_))};
  }

  int64_t advances_in(const Stage& stage, int64_t rows) const {
    return divide_up(rows, tile_.rows) * divide_up(stage.columns, step_);
  }

  Runs runs_of_a(const Stage& stage, int64_t top, int64_t rows) const {
    const Selection depths = block_.depths.from(stage.front);
    if (is_a_transposed()) {
      return {block_.a.from(block_.a_rows[top], 0).transposed(), depths, stage.depth, rows};
    }
    return {block_.a.from(0, depths[0]), block_.a_rows.from(top), rows, stage.depth, true};
  }

  Runs runs_of_b(const Stage& stage, int64_t left, int64_t columns) const {
    const Selection depths = block_.depths.from(stage.front);
    if (block_.b.column_stride == 1) return {block_.b.from(0, left), depths, stage.depth, columns};
    return {block_.b.from(depths[0], left).transposed(), {}, columns, stage.depth, true};
  }

  Packer b_packer(const Stage& stage, int64_t calls) const {
    return {tile_, runs_of_b(stage, stage.left, stage.columns),
            tile_.right(next_panels_, stage.depth, tile_.columns), calls,
            block_.b_sums ? block_.b_sums + stage.left : nullptr};
  }

  Packer a_packer(const Stage& stage, int64_t top, int64_t calls) const {
    return {tile_, runs_of_a(stage, top, std::min(strip_rows_, block_.rows - top)),
            interleaves_a() ? tile_.right(next_strip_, stage.depth, kTileRows)
                            : tile_.left(next_strip_, stage.depth, strip_stride_),
            calls, block_.a_sums && stage.left == 0 ? block_.a_sums + top : nullptr};
  }

  const float* a_in_place(const Stage& stage, int64_t row) const {
    return block_.a.as<float>().at(block_.a_rows[row], block_.depths.first + stage.front);
  }

  /// The stage's first band, but for its rows of a.
  Band first_band(const Stage& now) const {
    Band band{.depth = now.words,
              .is_interleaved = interleaves_a(),
              .b = panels_,
              .c = {block_.c.as<float>() + now.left, block_.c_stride, block_.c_rows},
              .alpha = block_.alpha};
    if (rounds_c()) {
      band.c = {sums_, width_};
      if (now.front + now.depth == block_.depth) {
        band.rounded = {block_.c.as<uint16_t>() + now.left, block_.c_stride, block_.c_rows};
        band.rounded_format = block_.c.format;
      }
    }
    if (now.front > 0 || block_.accumulate) {
      band.addend = {band.c.data, band.c.stride, band.c.taken};
    } else if (block_.bias) {
      band.addend = {block_.bias + now.left};
    }
    return band;
  }

  void move_down(Band& band) const {
    // With one slice, all bands' sums wait in one place.
    if (!rounds_c() || slices_ > 1) band.c.taken.first += tile_.rows;
    band.addend.taken.first += tile_.rows;
    band.rounded.taken.first += tile_.rows;
  }

  RowsOf<const float> rows_of_a(const Stage& now, int64_t top, int64_t in_strip) const {
    if (interleaves_a()) return {strip_ + in_strip / kTileRows * now.depth * kInterleave};
    if (packs_a()) return {strip_ + in_strip * strip_stride_, strip_stride_};
    return {block_.a.as<float>().at(0, block_.depths.first + now.front), block_.a.row_stride,
            block_.a_rows.from(top)};
  }

  void run_band(Band& band, const Stage& now, const Stage& next, int64_t top) {
    const auto in_fp32 = [&](int64_t left, float* to) {
      const int64_t columns = std::min(tile_.columns, now.columns - left);
      multiply_unpacked(runs_of_a(now, top, band.rows), runs_of_b(now, now.left + left, columns),
                        to, tile_.columns);
    };
    band.in_fp32 = in_fp32;
    const bool wraps = top + tile_.rows >= block_.rows;
    const Stage& following = wraps ? next : now;
    int64_t fetched = wraps ? 0 : top + tile_.rows;
    // The hardware follows short rows by itself.
    const bool fetches_a = !packs_a() && now.depth > 64;
    const int64_t end = fetches_a ? std::min(block_.rows, fetched + tile_.rows) : fetched;
    for (int64_t left = 0; left < now.columns; left += step_) {
      next_a_.advance(ahead_);
      next_b_.advance(ahead_);
      if (const int64_t rows = std::min(end - fetched, now.rows_per_step); rows > 0) {
        ahead_.add(rows, divide_up(following.depth, 16) + 1,
                   [&](int64_t row) { return a_in_place(following, fetched + row); });
        fetched += rows;
      }
      tile_.multiply(band, {left, std::min(left + step_, now.columns)}, ahead_);
    }
  }

  GemmBlock block_;
  const Tile& tile_;
  Tile::Use use_;
  int64_t slice_;  ///< The depth of a stage. It depends on the whole depth alone.
  int64_t slices_;
  int64_t strip_rows_;  ///< Of a, so many are packed at a time.
  int64_t strip_stride_;
  int64_t width_ = 0;
  int64_t step_ = 0;  ///< The columns that a band does between turns of packing.
  int64_t count_ = 0;
  float* panels_ = workspace();
  float* next_panels_ = panels_ + kStageWords;
  float* strip_ = next_panels_ + kStageWords;
  float* next_strip_ = strip_ + kStripWords;
  float* sums_ = panels_ + kSumsOffset;
  Packer next_a_;
  Packer next_b_;
  PrefetchQueue ahead_;
};

}  // namespace

void multiply(const GemmBlock& block, WorkStealing& stealing) {
  Stages(block).run_shared(stealing);
}

void multiply(GemmBlock block, WorkStealing::Stolen stolen) {
  block.rows = stolen.rows;
  block.a_rows = block.a_rows.from(stolen.top);
  block.c_rows = block.c_rows.from(stolen.top);
  if (block.a_sums) block.a_sums += stolen.top;
  block.b_sums = nullptr;
  WorkStealing unshared;
  Stages(block).run_last(stolen.stages, unshared);
}

}  // namespace stoker::kernels::inline STOKER_ISA
