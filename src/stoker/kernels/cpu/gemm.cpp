// Threads share c out as a grid of blocks. For each slice of the depth, a thread packs its columns
// of b into its own L2 cache and runs the rows of a past them. No thread waits for another.

#include "stoker/kernels/gemm.h"

#include <algorithm>
#include <limits>

#include "stoker/kernels/cpu/tile.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

// Packed b takes half of the smallest L2 cache that is usual with this instruction set.
constexpr int64_t kPackedFloats = (kIsa == Isa::avx512 ? 512 : 256) * 1024 / sizeof(float);
constexpr int64_t kMaxSlice = kIsa == Isa::avx512 ? 384 : 256;
constexpr int64_t kStripRows = 8 * kTileRows;
static_assert(kPackedFloats + kStripRows * kMaxSlice + kLanes <= kWorkspaceFloats);

constexpr double kMultipliesPerThread = 1 << 18;

struct Grid {
  int64_t block_rows;
  int64_t block_columns;
};

/// The grid whose slowest thread finishes first.
Grid choose_grid(const Gemm& job, int64_t slice) {
  // What it costs to fetch an element of each operand, in units of one multiplication.
  constexpr double kFetchA = 12;
  constexpr double kFetchB = 16;
  const double multiplies = 1.0 * job.batch * job.rows * job.columns * job.depth;
  const auto threads =
      static_cast<int64_t>(std::clamp<double>(multiplies / kMultipliesPerThread, 1, thread_count()));
  const int64_t panels = divide_up(job.columns, kTileColumns);
  const int64_t fewest = divide_up(panels, kPackedFloats / (slice * kTileColumns));

  Grid best{};
  double best_cost = std::numeric_limits<double>::infinity();
  for (int64_t across = fewest; across < fewest + threads && across <= panels; ++across) {
    for (int64_t down = 1; down <= threads; ++down) {
      const Grid grid{round_up(divide_up(job.rows, down), kTileRows),
                      divide_up(panels, across) * kTileColumns};
      const int64_t blocks = job.batch * divide_up(job.rows, grid.block_rows) *
                             divide_up(job.columns, grid.block_columns);
      const double cost = divide_up(blocks, threads) * (grid.block_rows + kFetchB) *
                          (grid.block_columns + kFetchA);
      if (cost < best_cost) {
        best_cost = cost;
        best = grid;
      }
    }
  }
  return best;
}

/// Lays `b` out as panels of `kTileColumns`, each contiguous.
void pack_panels(Matrix b, int64_t depth, int64_t columns, float* packed) {
  // Rows that are contiguous are read a few at a time from end to end, which prefetches well.
  const int64_t band = b.column_stride == 1 ? 8 : depth;
  for (int64_t top = 0; top < depth; top += band) {
    for (int64_t left = 0; left < columns; left += kTileColumns) {
      pack(b.from(top, left), std::min(band, depth - top), std::min(kTileColumns, columns - left),
           packed + left * depth + top * kTileColumns, kTileColumns);
    }
  }
}

/// Gathers each tile's rows of a transposed `a`. Read in place, they would use a third of each
/// cache line, at a stride that often maps them all to one cache set.
void pack_strip(Matrix a, int64_t rows, int64_t depth, float* packed) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* source = a.at(0, k);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      float* target = packed + row * depth + k * kTileRows;
      if (row + kTileRows <= rows) {
        std::memcpy(target, source + row, kTileRows * sizeof(float));
      } else {
        std::copy(source + row, source + rows, target);
      }
    }
  }
}

/// `block` times one slice of the depth, with `block.b` already packed into panels.
void multiply_slice(const Product& block, float* strip) {
  const bool packs_a = block.a.column_stride != 1;
  Product tile = block;
  for (int64_t row = 0; row < block.rows; row += tile.rows) {
    if (packs_a) {
      if (row % kStripRows == 0) {
        pack_strip(block.a.from(row, 0), std::min(kStripRows, block.rows - row), block.depth, strip);
      }
      tile.rows = std::min(kTileRows, block.rows - row);
      tile.a = {strip + row % kStripRows * block.depth, 1, kTileRows};
    } else {
      tile.rows = tile_height(block.rows - row);
      tile.a = block.a.from(row, 0);
    }
    for (int64_t column = 0; column < block.columns; column += kTileColumns) {
      tile.columns = std::min(kTileColumns, block.columns - column);
      tile.b = block.b + column * block.depth;
      tile.c = block.c + row * block.c_stride + column;
      if (block.addend) tile.addend = block.addend + row * block.addend_stride + column;
      multiply_tile(tile);
    }
  }
}

}  // namespace

template <>
void Gemm::run<kIsa>() const {
  const int64_t slice = divide_up(depth, divide_up(depth, kMaxSlice));
  const Grid grid = choose_grid(*this, slice);
  const int64_t down = divide_up(rows, grid.block_rows);
  const int64_t across = divide_up(columns, grid.block_columns);

  for_each_task(batch * down * across, [&](int64_t task) {
    const int64_t matrix = task / (down * across);
    const int64_t top = task / across % down * grid.block_rows;
    const int64_t left = task % across * grid.block_columns;
    float* const packed = workspace();
    Product block{.rows = std::min(grid.block_rows, rows - top),
                  .columns = std::min(grid.block_columns, columns - left),
                  .b = packed,
                  .b_stride = kTileColumns,
                  .c = c + (matrix * rows + top) * columns + left,
                  .c_stride = columns,
                  .alpha = alpha,
                  .addend = bias ? bias + left : nullptr};
    for (int64_t k = 0; k < depth; k += slice) {
      block.depth = std::min(slice, depth - k);
      block.a = a.from(top, k);
      block.a.data += matrix * a_batch_stride;
      if (accumulate || k > 0) {
        block.addend = block.c;
        block.addend_stride = columns;
      }
      Matrix b_slice = b.from(k, left);
      b_slice.data += matrix * b_batch_stride;
      pack_panels(b_slice, block.depth, block.columns, packed);
      multiply_slice(block, packed + kPackedFloats);
    }
  });
}

}  // namespace stoker::kernels
