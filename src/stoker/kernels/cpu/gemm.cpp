// Threads share c out as a grid of blocks. None waits for another, but a free one steals work.

#include "stoker/kernels/gemm.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/gemm_block.h"
#include "stoker/kernels/cpu/tile.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

const Tile& tile_for_formats(const Gemm& job) {
  const auto both = [&](const auto& test) {
    return test(job.a.values.format) && (job.b.blocks || test(job.b.values.format));
  };
  const auto fits_bf16 = [](Format format) {
    return format != Format::f32 && format != Format::f16 && format != Format::f32_as_f16;
  };
  if (both(fits_bf16)) return bf16_tile(job.features);
  if (both([](Format format) { return format == Format::f32; })) return fp32_tile(job.features);
  return fma_tile();
}

const Tile& tile_for(const Gemm& job) {
  const Tile& tile = tile_for_formats(job);
  const int64_t side = std::min(job.rows + job.skipped_rows, job.columns);
  return side >= tile.min_side && job.depth >= tile.min_depth ? tile : fma_tile();
}

/// Cuts `size` into `parts` runs of whole units, which differ by one unit at most.
struct EvenSplit {
  int64_t size, unit, parts;

  int64_t units() const { return divide_up(size, unit); }
  int64_t start(int64_t part) const { return std::min(size, units() * part / parts * unit); }
  int64_t length(int64_t part) const { return start(part + 1) - start(part); }
  int64_t longest() const { return std::min(size, divide_up(units(), parts) * unit); }
};

struct BlockGrid {
  const Tile* tile;
  EvenSplit down, across;

  int64_t blocks() const { return down.parts * across.parts; }
};

/// The grid whose slowest thread finishes first, when it is laid over each of `matrices`.
BlockGrid choose_grid(const Gemm& job, int64_t matrices, bool rounds_c) {
  constexpr double kMultipliesPerThread = 1 << 18;
  const Tile& tile = tile_for(job);
  // What it costs to fetch an element of each operand, in units of one multiplication.
  const double fetch_a = tile.speed * (job.a.column_stride == 1 ? 4 : 8);
  const double fetch_b = tile.speed * (job.b.column_stride == 1 ? 8 : 12);
  const double multiplies = static_cast<double>(job.batch * job.rows * job.columns) * job.depth;
  const auto threads = static_cast<int64_t>(
      std::clamp<double>(multiplies / (kMultipliesPerThread * tile.speed), 1, thread_count()));
  const int64_t min_down = rounds_c ? divide_up(job.rows, kMaxRoundedRows) : 1;

  BlockGrid best{};
  double best_cost = std::numeric_limits<double>::infinity();
  for (EvenSplit across{job.columns, tile.column_unit, 1};
       across.parts <= std::min(threads, across.units()); ++across.parts) {
    EvenSplit down{job.rows, tile.rows, min_down};
    const int64_t max_down = std::min(down.units(), min_down - 1 + threads / across.parts);
    for (; down.parts <= max_down; ++down.parts) {
      const BlockGrid grid{&tile, down, across};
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

GemmBlock block_of(const Gemm& job, const BlockGrid& grid, int64_t number) {
  const int64_t down = number / grid.across.parts;
  const int64_t across = number % grid.across.parts;
  const int64_t left = grid.across.start(across);
  const int64_t top = grid.down.start(down);
  const Selection rows = job.taken_rows.from(top);
  return {.tile = grid.tile,
          .rows = grid.down.length(down),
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
          .accumulate = job.accumulate,
          .a_sums = job.sums && job.sums_are_of_a && across == 0 ? job.sums + top : nullptr,
          .b_sums = job.sums && !job.sums_are_of_a && down == 0 ? job.sums + left : nullptr};
}

/// Once every block has a thread, those that finish help the others.
void multiply_each(const Tile& tile, int64_t count, const auto& block_number) {
  constexpr int64_t kMaxShared = 256;
  std::vector<WorkStealing> stealing(count <= kMaxShared ? count : 0);
  std::atomic<int64_t> started = 0;
  for_each_task(count, [&](int64_t number) {
    WorkStealing unshared;
    if (stealing.empty()) return multiply(block_number(number), unshared);
    ++started;
    multiply(block_number(number), stealing[number]);
    if (started < count) return;
    for (int64_t other = (number + 1) % count; other != number; other = (other + 1) % count) {
      while (const auto stolen = stealing[other].steal(tile))
        multiply(block_number(other), *stolen);
    }
  });
}

int64_t count_of_sums(const Gemm& job) {
  if (!job.sums) return 0;
  return job.sums_are_of_a ? job.rows : job.columns;
}

void multiply_by_blocks(const Gemm& job) {
  std::fill_n(job.sums, count_of_sums(job), 0.0F);
  const BlockGrid grid = choose_grid(job, job.batch, job.c.format != Format::f32);
  multiply_each(*grid.tile, job.batch * grid.blocks(), [&](int64_t task) {
    const int64_t matrix = task / grid.blocks();
    GemmBlock block = block_of(job, grid, task % grid.blocks());
    block.a.values = block.a.values.from(matrix * job.a_batch_stride);
    block.b.values = block.b.values.from(matrix * job.b_batch_stride);
    block.c = block.c.from(matrix * job.rows * job.columns);
    return block;
  });
}

/// A small c with a great depth, such as the gradient of a narrow layer's weight, is shared out by
/// depth too (split-K). With a grid alone, every thread would read much of both operands.
int64_t depth_parts(const Gemm& job) {
  constexpr int64_t kMaxSums = int64_t{1} << 21;
  const int64_t size = job.rows * job.columns;
  const auto min_depth = std::max<int64_t>(768, 4 * std::llround(std::sqrt(size)));
  if (job.batch > 1) return 1;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(std::min(job.depth / min_depth, kMaxSums / size), 1, 64));
}

void multiply_split_k(const Gemm& job, int64_t parts) {
  // Each part has a c of its own, and after that its sums of an operand.
  const int64_t size = job.rows * job.columns;
  const int64_t stride = round_up(size + count_of_sums(job), 16);
  const auto sums = allocate_floats(parts * stride);
  for (int64_t part = 0; part < parts; ++part) {
    std::fill_n(sums.get() + part * stride + size, count_of_sums(job), 0.0F);
  }
  const EvenSplit depths{job.depth, 1, parts};
  Gemm partial = job;
  partial.bias = nullptr;
  partial.accumulate = false;
  const BlockGrid grid = choose_grid(job, parts, false);
  multiply_each(*grid.tile, parts * grid.blocks(), [&](int64_t task) {
    const int64_t part = task / grid.blocks();
    Gemm own = partial;
    own.c = sums.get() + part * stride;
    if (own.sums) own.sums = own.c.as<float>() + size;
    GemmBlock block = block_of(own, grid, task % grid.blocks());
    block.depth = depths.length(part);
    block.depths = block.depths.from(depths.start(part));
    block.c_rows.indices = nullptr;
    return block;
  });

  const auto sum_of_parts = [&](int64_t place, int64_t count) {
    Vec sum{};
    for (int64_t part = 0; part < parts; ++part)
      sum += load(sums.get() + part * stride + place, count);
    return sum;
  };
  for_each_vector(0, count_of_sums(job), [&](int64_t i, int64_t count) {
    store(job.sums + i, sum_of_parts(size + i, count), count);
  });
  // The threads are awake, so the tasks may be small.
  with_float_or_half(job.c.format, [&]<class Element> {
    for_each_row(job.rows, 16 * parts * job.columns, [&](int64_t row) {
      Element* const c = job.c.as<Element>() + job.taken_rows[row] * job.columns;
      for_each_vector(0, job.columns, [&](int64_t i, int64_t count) {
        Vec sum = sum_of_parts(row * job.columns + i, count);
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
  parts > 1 ? multiply_split_k(*this, parts) : multiply_by_blocks(*this);
}

}  // namespace stoker::kernels
