// Threads share c out as a grid of blocks. None waits for another, but one that is done helps.

#include "stoker/kernels/gemm.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/gemm_block.h"
#include "stoker/kernels/cpu/thin_gemm.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// Cuts `size` into `parts` runs of whole units, which differ by one unit at most.
struct Cut {
  int64_t size, unit, parts;

  int64_t units() const { return divide_up(size, unit); }
  int64_t start(int64_t part) const { return std::min(size, units() * part / parts * unit); }
  int64_t length(int64_t part) const { return start(part + 1) - start(part); }
  int64_t longest() const { return std::min(size, divide_up(units(), parts) * unit); }
};

struct Grid {
  Cut down, across;

  int64_t blocks() const { return down.parts * across.parts; }
};

/// The grid whose slowest thread finishes first, when it is laid over each of `matrices`.
Grid choose_grid(const Gemm& job, int64_t matrices, bool rounds_c) {
  constexpr double kMultipliesPerThread = 1 << 18;
  // What it costs to fetch an element of each operand, in units of one multiplication.
  const double fetch_a = job.a.column_stride == 1 ? 4 : 8;
  const double fetch_b = job.b.column_stride == 1 ? 8 : 12;
  const double multiplies = static_cast<double>(job.batch * job.rows * job.columns) * job.depth;
  const auto threads = static_cast<int64_t>(
      std::clamp<double>(multiplies / kMultipliesPerThread, 1, thread_count()));
  const int64_t fewest_down = rounds_c ? divide_up(job.rows, kMostRoundedRows) : 1;

  Grid best{};
  double best_cost = std::numeric_limits<double>::infinity();
  for (Cut across{job.columns, kLanes, 1}; across.parts <= std::min(threads, across.units());
       ++across.parts) {
    Cut down{job.rows, kTileRows, fewest_down};
    const int64_t most_down = std::min(down.units(), fewest_down - 1 + threads / across.parts);
    for (; down.parts <= most_down; ++down.parts) {
      const Grid grid{down, across};
      const double cost = divide_up(matrices * grid.blocks(), threads) *
                          (down.longest() + fetch_b) * (across.longest() + fetch_a);
      if (cost < best_cost) {
        best_cost = cost;
        best = grid;
      }
    }
  }
  return best;
}

GemmBlock block_of(const Gemm& job, const Grid& grid, int64_t number) {
  const int64_t down = number / grid.across.parts;
  const int64_t across = number % grid.across.parts;
  const int64_t left = grid.across.start(across);
  const Selection rows = job.taken_rows.from(grid.down.start(down));
  return {.rows = grid.down.length(down),
          .columns = grid.across.length(across),
          .depth = job.depth,
          .a = job.a,
          .b = job.b.from(0, left),
          .a_rows = rows,
          .depths = job.taken_depths,
          .c = job.c.from(left),
          .c_stride = job.columns,
          .c_rows = rows,
          .alpha = job.alpha,
          .bias = job.bias ? job.bias + left : nullptr,
          .accumulate = job.accumulate};
}

/// Once every block has a thread, those that finish help the others.
void multiply_each(int64_t count, const auto& block_number) {
  constexpr int64_t kMostShared = 256;
  std::vector<Progress> progress(count <= kMostShared ? count : 0);
  std::atomic<int64_t> started = 0;
  for_each_task(count, [&](int64_t number) {
    Progress unshared;
    if (progress.empty()) return multiply(block_number(number), unshared);
    ++started;
    multiply(block_number(number), progress[number]);
    if (started < count) return;
    for (int64_t other = (number + 1) % count; other != number; other = (other + 1) % count) {
      while (const auto rest = progress[other].take()) multiply(block_number(other), *rest);
    }
  });
}

void multiply_by_blocks(const Gemm& job) {
  const Grid grid = choose_grid(job, job.batch, job.c.format != Format::f32);
  multiply_each(job.batch * grid.blocks(), [&](int64_t task) {
    const int64_t matrix = task / grid.blocks();
    GemmBlock block = block_of(job, grid, task % grid.blocks());
    block.a.values = block.a.values.from(matrix * job.a_batch_stride);
    block.b.values = block.b.values.from(matrix * job.b_batch_stride);
    block.c = block.c.from(matrix * job.rows * job.columns);
    return block;
  });
}

/// A small c with a great depth, such as the gradient of a narrow layer's weight, is shared out by
/// depth too. With a grid alone, every thread would read much of both operands.
int64_t depth_parts(const Gemm& job) {
  constexpr int64_t kMostSums = int64_t{1} << 21;
  const int64_t size = job.rows * job.columns;
  const auto least_depth = std::max<int64_t>(768, 4 * std::llround(std::sqrt(size)));
  if (job.batch > 1) return 1;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(job.depth / least_depth, kMostSums / size), 1, 64));
}

void multiply_by_parts(const Gemm& job, int64_t parts) {
  const int64_t stride = round_up(job.rows * job.columns, 16);
  const auto sums = allocate_floats(parts * stride);
  const Cut depths{job.depth, 1, parts};
  Gemm partial = job;
  partial.bias = nullptr;
  partial.accumulate = false;
  partial.c = sums.get();
  const Grid grid = choose_grid(job, parts, false);
  multiply_each(parts * grid.blocks(), [&](int64_t task) {
    const int64_t part = task / grid.blocks();
    GemmBlock block = block_of(partial, grid, task % grid.blocks());
    block.depth = depths.length(part);
    block.depths = block.depths.from(depths.start(part));
    block.c = block.c.from(part * stride);
    block.c_rows.indices = nullptr;
    return block;
  });

  // The threads are awake, so the tasks may be small.
  with_float_or_half(job.c.format, [&]<class Element> {
    for_each_row(job.rows, 16 * parts * job.columns, [&](int64_t row) {
      const float* const first = sums.get() + row * job.columns;
      Element* const c = job.c.as<Element>() + job.taken_rows[row] * job.columns;
      for_each_vector(0, job.columns, [&](int64_t i, int64_t count) {
        Vec sum{};
        for (int64_t part = 0; part < parts; ++part) sum += load(first + part * stride + i, count);
        if (job.accumulate) sum += load(c + i, count);
        if (job.bias) sum += load(job.bias + i, count);
        store(c + i, sum, count);
      });
    });
  });
}

}  // namespace

template <>
void Gemm::run<kIsa>() const {
  if (multiply_if_thin(*this)) return;
  const int64_t parts = depth_parts(*this);
  parts > 1 ? multiply_by_parts(*this, parts) : multiply_by_blocks(*this);
}

}  // namespace stoker::kernels
