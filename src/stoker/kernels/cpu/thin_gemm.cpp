// A matmul with a thin result, as in a low-rank adapter, costs little more than reading its wide
// operand. So that is read once, in place, with the vectors along whichever side is contiguous.

#include <algorithm>
#include <array>

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/gemm_block.h"
#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

constexpr int64_t kMaxThin = Gemm::kMaxThin;
constexpr int64_t kThinGroup = kIsa == Isa::avx512 ? 8 : 4;  // How many share a tile's registers.
constexpr int64_t kWideGroup = 3;                            // The same of wide rows or vectors.
constexpr int64_t kThinSlice = 256;  // Sums start again at this depth, to keep their error small.

/// result = wide thin^T, where wide is length x depth and thin is width x depth.
struct ThinMatmul {
  const Gemm& job;
  bool is_a_wide;
  Operand wide = is_a_wide ? job.a : job.b.transposed();
  Operand thin = is_a_wide ? job.b.transposed() : job.a;
  int64_t length = is_a_wide ? job.rows : job.columns;
  int64_t width = is_a_wide ? job.columns : job.rows;
  int64_t padded_width = round_up(width, kThinGroup);

  /// Writes `count` <= kLanes neighbours of c.
  void finish(int64_t row, int64_t column, Vec sums, int64_t count) const {
    with_float_or_half(job.c.format, [&]<class Element> {
      Element* const c = job.c.as<Element>() + row * job.columns + column;
      const Vec base = job.accumulate ? load(c, count)
                       : job.bias     ? load(job.bias + column, count)
                                      : Vec{};
      store(c, job.alpha * sums + base, count);
    });
  }

  /// Writes the results of `count` <= kLanes wide rows. Each vector of `sums` is for one thin row.
  void finish_thin_rows(int64_t top, int64_t count, int64_t first, Square sums) const {
    const int64_t rows = std::min(kLanes, width - first);
    if (!is_a_wide) {
      for (int64_t i = 0; i < rows; ++i) finish(first + i, top, sums[i], count);
      return;
    }
    swap_blocks<kLanes / 2>(sums);
    for (int64_t i = 0; i < count; ++i) finish(top + i, first, sums[i], rows);
  }
};

/// Lane i of the result is the sum of the lanes of vector i.
Vec sums_of_lanes(Square square) {
  swap_blocks<kLanes / 2>(square);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) square[i] += square[i + half];
  }
  return square[0];
}

/// Adds the products of `kWideGroup` wide rows with `kThinGroup` thin ones, lane by lane.
template <class Element>
[[gnu::flatten]] void add_dots(std::array<const Element*, kWideGroup> rows, int64_t ahead,
                               const float* thin, int64_t stride, int64_t begin, int64_t end,
                               Square* totals, int64_t first, int64_t count) {
  Vec sums[kWideGroup][kThinGroup] = {};
  for_each_vector(begin, end, [&](int64_t k, int64_t lanes) {
    Vec values[kWideGroup];
#pragma GCC unroll 3
    for (int row = 0; row < kWideGroup; ++row) {
      __builtin_prefetch(rows[row] + k + ahead, 0, 2);
      values[row] = load(rows[row] + k, lanes);
    }
#pragma GCC unroll 8
    for (int t = 0; t < kThinGroup; ++t) {
      const Vec factors = load(thin + t * stride + k);
#pragma GCC unroll 3
      for (int row = 0; row < kWideGroup; ++row) sums[row][t] += factors * values[row];
    }
  });
#pragma GCC unroll 3
  for (int row = 0; row < kWideGroup; ++row) {
#pragma GCC unroll 8
    for (int t = 0; t < kThinGroup; ++t) {
      if (row < count) totals[t][first + row] += sums[row][t];
    }
  }
}

/// For a wide operand with contiguous rows.
template <class Element>
void multiply_by_dots(const ThinMatmul& call) {
  const int64_t depth = call.job.depth;
  const int64_t stride = round_up(depth, kLanes) + kLanes;  // Spread over the cache sets.
  const auto thin = allocate_floats(call.padded_width * stride);
  std::fill(thin.get() + call.width * stride, thin.get() + call.padded_width * stride, 0.0F);
  pack(call.thin, call.width, depth, thin.get(), stride);

  const auto wide = call.wide.as<Element>();
  constexpr int64_t kRows = kLanes / kWideGroup * kWideGroup;
  const int64_t grain = round_up(rows_per_task(4 * depth), kRows);
  parallel_for(call.length, grain, [&](int64_t begin, int64_t end) {
    for (int64_t top = begin; top < end; top += kRows) {
      const int64_t count = std::min(kRows, end - top);
      std::array<Square, kMaxThin> totals;
      std::fill_n(totals.begin(), call.padded_width, Square{});
      for (int64_t first = 0; first < count; first += kWideGroup) {
        std::array<const Element*, kWideGroup> rows{};
        for (int64_t i = 0; i < kWideGroup; ++i) {
          rows[i] = wide.at(top + std::min(first + i, count - 1), 0);
        }
        for (int64_t k = 0; k < depth; k += kThinSlice * kLanes) {
          for (int64_t t = 0; t < call.width; t += kThinGroup) {
            add_dots(rows, kWideGroup * wide.row_stride, thin.get() + t * stride, stride, k,
                     std::min(depth, k + kThinSlice * kLanes), &totals[t], first, count - first);
          }
        }
      }
      for (int64_t first = 0; first < call.width; first += kLanes) {
        Square sums{};
        for (int64_t t = first; t < std::min(call.width, first + kLanes); ++t) {
          sums[t - first] = sums_of_lanes(totals[t]);
        }
        call.finish_thin_rows(top, count, first, sums);
      }
    }
  });
}

/// to += thin^T wide, for `kThinGroup` columns of thin and up to `kWideGroup` vectors of wide.
template <class Element>
[[gnu::flatten]] void add_outer_products(const Element* wide, int64_t wide_stride, int64_t columns,
                                         const float* thin, int64_t depth, float* to,
                                         int64_t to_stride) {
  Vec sums[kThinGroup][kWideGroup] = {};
  const auto accumulate = [&](int64_t count) {
    for (int64_t k = 0; k < depth; ++k) {
      Vec values[kWideGroup];
#pragma GCC unroll 3
      for (int v = 0; v < kWideGroup; ++v) {
        const Element* const at = wide + k * wide_stride + v * kLanes;
        __builtin_prefetch(at + kWideGroup * kLanes, 0, 2);
        values[v] = load(at, std::clamp<int64_t>(count - v * kLanes, 0, kLanes));
      }
#pragma GCC unroll 8
      for (int t = 0; t < kThinGroup; ++t) {
#pragma GCC unroll 3
        for (int v = 0; v < kWideGroup; ++v) sums[t][v] += thin[k * kMaxThin + t] * values[v];
      }
    }
  };
  columns >= kWideGroup* kLanes ? accumulate(kWideGroup * kLanes) : accumulate(columns);
#pragma GCC unroll 8
  for (int t = 0; t < kThinGroup; ++t) {
#pragma GCC unroll 3
    for (int v = 0; v < kWideGroup; ++v) {
      float* const at = to + t * to_stride + v * kLanes;
      store(at, load(at) + sums[t][v]);
    }
  }
}

/// For a wide operand with contiguous columns. Tasks take a few of them, over part of the depth.
template <class Element>
void multiply_by_outer_products(const ThinMatmul& call) {
  constexpr int64_t kColumns = kWideGroup * kLanes;
  constexpr int64_t kTaskColumns = 192;
  constexpr int64_t kStreams = 32;  // As many rows as the hardware fetches ahead in.
  const int64_t depth = call.job.depth;
  const int64_t across = divide_up(call.length, kTaskColumns);
  const int64_t part_depth =
      round_up(divide_up(depth, std::max<int64_t>(128 / across, 1)), 2 * kStreams);
  const int64_t parts = divide_up(depth, part_depth);
  const int64_t size = call.padded_width * kTaskColumns;
  const auto sums = allocate_floats(across * parts * size);
  const auto wide = call.wide.as<Element>();
  for_each_task(parts * across, [&](int64_t task) {
    const int64_t left = task % across * kTaskColumns;
    const int64_t columns = std::min(kTaskColumns, call.length - left);
    const int64_t end = std::min(depth, (task / across + 1) * part_depth);
    float* const own = sums.get() + task * size;
    std::fill_n(own, size, 0.0F);
    std::array<float, kStreams * kMaxThin> thin{};
    for (int64_t k = task / across * part_depth; k < end; k += kStreams) {
      const int64_t count = std::min(kStreams, end - k);
      pack(call.thin.transposed().from(k, 0), count, call.width, thin.data(), kMaxThin);
      for (int64_t i = 0; i < columns; i += kColumns) {
        for (int64_t t = 0; t < call.width; t += kThinGroup) {
          add_outer_products(wide.at(left + i, k), wide.column_stride, columns - i, &thin[t], count,
                             own + t * kTaskColumns + i, kTaskColumns);
        }
      }
    }
  });

  for_each_task(divide_up(call.length, kLanes), [&](int64_t vector) {
    const int64_t top = vector * kLanes;
    const float* const corner = sums.get() + top / kTaskColumns * size + top % kTaskColumns;
    for (int64_t first = 0; first < call.width; first += kLanes) {
      Square totals{};
      for (int64_t t = first; t < std::min(call.width, first + kLanes); ++t) {
        for (int64_t part = 0; part < parts; ++part) {
          totals[t - first] += load(corner + part * across * size + t * kTaskColumns);
        }
      }
      call.finish_thin_rows(top, std::min(kLanes, call.length - top), first, totals);
    }
  });
}

}  // namespace

bool multiply_if_thin(const Gemm& job) {
  constexpr int64_t kMinSide = 128;
  const ThinMatmul call{job, job.rows >= job.columns};
  const Format format = call.wide.values.format;
  if (call.width > kMaxThin || std::min(call.length, job.depth) < kMinSide || job.batch > 1 ||
      job.taken_rows.indices || job.taken_depths.indices || job.sums || call.wide.blocks ||
      bytes_of(format) == 1) {
    return false;
  }
  with_any_element(format, [&]<class Element> {
    if constexpr (sizeof(Element) > 1) {
      call.wide.column_stride == 1 ? multiply_by_dots<Element>(call)
                                   : multiply_by_outer_products<Element>(call);
    }
  });
  return true;
}

}  // namespace stoker::kernels::inline STOKER_ISA
