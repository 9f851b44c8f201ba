// Threads share c out as a grid of blocks, and none waits for another. A thread goes through its
// block in stages. A stage is a piece of b, packed into the thread's L2 cache, with all the block's
// rows of a run past it. Whatever the next rows and the next stage need is fetched meanwhile.

#include "stoker/kernels/gemm.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/packer.h"
#include "stoker/kernels/cpu/partial_sums.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

// Two stages fit the smallest L2 cache that is usual with this instruction set.
constexpr int64_t kStageFloats = (kIsa == Isa::avx512 ? 384 : 192) * 1024 / sizeof(float);
constexpr int64_t kMaxSlice = kIsa == Isa::avx512 ? 384 : 256;
constexpr int64_t kColumnsPerFetch = 64;  // How much is multiplied between bursts of fetching.
constexpr int64_t kStripRows = 8 * kTileRows;
constexpr int64_t kStripStride = kMaxSlice + 16;  // Spreads a tile's rows over the cache sets.
constexpr int64_t kStripFloats = kStripRows * kStripStride;
static_assert(2 * (kStageFloats + kStripFloats) <= kWorkspaceFloats);

struct Grid {
  int64_t block_rows;
  int64_t block_columns;
};

/// The grid whose slowest thread finishes first.
Grid choose_grid(const Gemm& job) {
  constexpr double kMultipliesPerThread = 1 << 18;
  // What it costs to fetch an element of each operand, in units of one multiplication.
  const double fetch_a = job.a.column_stride == 1 ? 4 : 8;
  const double fetch_b = job.b.column_stride == 1 ? 8 : 12;
  const double multiplies = static_cast<double>(job.batch * job.rows * job.columns) * job.depth;
  const auto threads = static_cast<int64_t>(
      std::clamp<double>(multiplies / kMultipliesPerThread, 1, thread_count()));

  Grid best{};
  double best_cost = std::numeric_limits<double>::infinity();
  for (int64_t across = 1; across <= threads; ++across) {
    for (int64_t down = 1; down * across <= threads; ++down) {
      const Grid grid{round_up(divide_up(job.rows, down), 2),
                      round_up(divide_up(job.columns, across), kLanes)};
      const int64_t blocks = job.batch * divide_up(job.rows, grid.block_rows) *
                             divide_up(job.columns, grid.block_columns);
      const double cost =
          divide_up(blocks, threads) * (grid.block_rows + fetch_b) * (grid.block_columns + fetch_a);
      if (cost < best_cost) {
        best_cost = cost;
        best = grid;
      }
    }
  }
  return best;
}

int64_t fetches_in(const Product& part) {
  return divide_up(part.rows, kTileRows) * divide_up(part.columns, kColumnsPerFetch);
}

/// One thread's block of c.
class Block {
 public:
  /// `whole` is the block's product, but for the three matrices.
  Block(const Product& whole, Operand a, Operand b, MutableArray c)
      : whole_(whole),
        a_(a),
        b_(b),
        c_(c),
        slice_(divide_up(whole.depth, divide_up(whole.depth, kMaxSlice))),
        slices_(divide_up(whole.depth, slice_)) {
    const int64_t panels = divide_up(whole.columns, kTileColumns);
    const int64_t most = kStageFloats / (slice_ * kTileColumns);
    width_ = divide_up(panels, divide_up(panels, most)) * kTileColumns;
    stages_ = divide_up(whole.columns, width_) * slices_;
    if (rounds_c()) sums_ = allocate_floats((slices_ == 1 ? kTileRows : whole.rows) * width_);
  }

  void run() {
    next_b_ = b_packer(0, 1);
    if (packs_a()) next_a_ = a_packer(0, 0, 1);
    for (int64_t index = 0; index < stages_; ++index) {
      next_b_.finish();
      std::swap(panels_, next_panels_);
      const Product now = stage(index);
      next_b_ = index + 1 == stages_ ? Packer() : b_packer(index + 1, fetches_in(now));
      if (packs_a()) {
        run_by_strips(index, now);
      } else {
        run_rows(index, 0, now);
      }
    }
  }

 private:
  /// A transposed a is packed too. In place, its rows often all fall in one cache set.
  bool packs_a() const { return a_.column_stride != 1 || a_.values.format != Format::f32; }
  bool rounds_c() const { return c_.format != Format::f32; }

  int64_t depth_before(int64_t index) const { return index % slices_ * slice_; }
  int64_t columns_before(int64_t index) const { return index / slices_ * width_; }

  Product stage(int64_t index) const {
    const int64_t k = depth_before(index);
    const int64_t left = columns_before(index);
    Product part = whole_;
    part.columns = std::min(width_, whole_.columns - left);
    part.depth = std::min(slice_, whole_.depth - k);
    part.a = a_.from(0, k).as<float>();
    part.c = rounds_c() ? sums_.get() : c_.as<float>() + left;
    if (rounds_c()) part.c_stride = slices_ == 1 ? 0 : width_;
    if (part.addend) part.addend += left;
    if (k > 0) part.accumulate();
    return part;
  }

  Packer b_packer(int64_t index, int64_t calls) const {
    const Product part = stage(index);
    return {b_.from(depth_before(index), columns_before(index)),
            part.depth,
            part.columns,
            kTileColumns,
            next_panels_,
            calls};
  }

  Packer a_packer(int64_t index, int64_t row, int64_t calls) const {
    return {a_.from(row, depth_before(index)),
            std::min(kStripRows, whole_.rows - row),
            stage(index).depth,
            kStripStride,
            next_strip_,
            calls};
  }

  void run_by_strips(int64_t index, Product now) {
    for (int64_t row = 0; row < now.rows; row += kStripRows) {
      next_a_.finish();
      std::swap(strip_, next_strip_);
      now.a = {strip_, 0};
      Product part = now.rows_from(row, std::min(kStripRows, now.rows - row));
      part.a.row_stride = kStripStride;
      next_a_ = row + kStripRows < now.rows ? a_packer(index, row + kStripRows, fetches_in(part))
                : index + 1 < stages_       ? a_packer(index + 1, 0, fetches_in(part))
                                            : Packer();
      run_rows(index, row, part);
    }
  }

  /// Moves a band of finished sums into a 16-bit c, while they are in the L1 cache.
  void round_band(int64_t index, int64_t top, const Product& band) const {
    with_float_or_half(c_.format, [&]<class Half> {
      Half* const corner = c_.as<Half>() + top * whole_.c_stride + columns_before(index);
      for (int64_t row = 0; row < band.rows; ++row) {
        convert(band.c + row * band.c_stride, band.columns, corner + row * whole_.c_stride);
      }
    });
  }

  /// `part` is the stage's rows from `top` on.
  void run_rows(int64_t index, int64_t top, const Product& part) {
    const bool prefetch_a = !packs_a();
    const bool is_finished = rounds_c() && index % slices_ == slices_ - 1;
    const int64_t rows_per_fetch = divide_up(kTileRows, divide_up(part.columns, kColumnsPerFetch));
    for (int64_t row = 0; row < part.rows;) {
      Product band = part.rows_from(row, tile_height(part.rows - row));
      if (rounds_c()) band.c_stride = width_;
      row += band.rows;
      int64_t ahead = row;
      const int64_t end = prefetch_a ? std::min(part.rows, row + kTileRows) : row;
      Product tile = band;
      tile.b_stride = kTileColumns;
      for (int64_t column = 0; column < part.columns; column += kTileColumns) {
        if (column % kColumnsPerFetch == 0) {
          const int64_t count = std::min(rows_per_fetch, end - ahead);
          if (count > 0) prefetch(part.a.at(ahead, 0), part.a.row_stride, count, part.depth);
          ahead += count;
          next_a_.advance();
          next_b_.advance();
        }
        tile.columns = std::min(kTileColumns, part.columns - column);
        tile.b = panels_ + column * part.depth;
        tile.c = band.c + column;
        if (band.addend) tile.addend = band.addend + column;
        multiply_tile(tile);
      }
      if (is_finished) round_band(index, top + row - band.rows, band);
    }
  }

  Product whole_;
  Operand a_;
  Operand b_;
  MutableArray c_;
  std::shared_ptr<float> sums_;  ///< For a 16-bit c. With one slice, all bands share one place.
  int64_t slice_;                ///< The depth of a stage. It depends on the whole depth alone.
  int64_t slices_;
  int64_t width_ = 0;
  int64_t stages_ = 0;
  float* panels_ = workspace();
  float* next_panels_ = panels_ + kStageFloats;
  float* strip_ = next_panels_ + kStageFloats;
  float* next_strip_ = strip_ + kStripFloats;
  Packer next_a_;
  Packer next_b_;
};

void multiply_block(const Gemm& job, int64_t matrix, int64_t top, int64_t left, Grid grid) {
  const MutableArray c = job.c.from((matrix * job.rows + top) * job.columns + left);
  Product block{.rows = std::min(grid.block_rows, job.rows - top),
                .columns = std::min(grid.block_columns, job.columns - left),
                .depth = job.depth,
                .c = c.as<float>(),
                .c_stride = job.columns,
                .alpha = job.alpha,
                .addend = job.bias ? job.bias + left : nullptr};
  if (job.accumulate) block.accumulate();
  Operand a = job.a.from(top, 0);
  Operand b = job.b.from(0, left);
  a.values = a.values.from(matrix * job.a_batch_stride);
  b.values = b.values.from(matrix * job.b_batch_stride);
  Block(block, a, b, c).run();
}

/// A small c with a great depth, such as the gradient of a narrow layer's weight, is shared out by
/// depth. With a grid, every thread would read most of both operands.
int64_t depth_parts(const Gemm& job) {
  if (job.batch > 1 || job.bias || job.accumulate || job.rows * job.columns > 256 * 128) return 1;
  return std::bit_floor<uint64_t>(std::clamp<int64_t>(job.depth / 768, 1, 64));
}

void multiply_by_parts(const Gemm& job, int64_t parts) {
  const int64_t size = job.rows * job.columns;
  const int64_t stride = round_up(size, 16);
  const auto sums = allocate_floats(parts * stride);
  for_each_task(parts, [&](int64_t index) {
    const int64_t first = job.depth * index / parts;
    Gemm part = job;
    part.depth = job.depth * (index + 1) / parts - first;
    part.a = job.a.from(0, first);
    part.b = job.b.from(first, 0);
    part.c = sums.get() + index * stride;
    multiply_block(part, 0, 0, 0, {job.rows, job.columns});
  });
  with_float_or_half(job.c.format, [&]<class Element> {
    add_parts(sums.get(), parts, stride, size, job.c.as<Element>());
  });
}

}  // namespace

template <>
void Gemm::run<kIsa>() const {
  if (const int64_t parts = depth_parts(*this); parts > 1) return multiply_by_parts(*this, parts);
  const Grid grid = choose_grid(*this);
  const int64_t down = divide_up(rows, grid.block_rows);
  const int64_t across = divide_up(columns, grid.block_columns);
  for_each_task(batch * down * across, [&](int64_t task) {
    multiply_block(*this, task / (down * across), task / across % down * grid.block_rows,
                   task % across * grid.block_columns, grid);
  });
}

}  // namespace stoker::kernels
