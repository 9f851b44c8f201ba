#include "stoker/kernels/cpu/packer.h"

#include <algorithm>
#include <utility>

#include "stoker/kernels/cpu/band.h"
#include "stoker/kernels/cpu/block_cursor.h"
#include "stoker/kernels/cpu/fma_tile.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

/// A piece is one row if rows are contiguous, and else this many rows of `kLanes` columns.
constexpr int64_t kRun = 64;

/// Looks ahead to `count` values of each of `runs` rows or columns, which lie `stride` apart.
void look_ahead_to(const Operand& from, int64_t stride, Selection taken, int64_t runs,
                   int64_t count, Lookahead& ahead) {
  if (!from.blocks) {
    const int64_t size = bytes_of(from.values.format);
    const char* const start = from.values.as<char>();
    return ahead.add(runs, lines_of(start, stride * size, count * size),
                     [=](int64_t run) { return start + taken[run] * stride * size; });
  }
  const Blocks blocks = *from.blocks;
  const auto first_of = [&](int64_t run) { return from.first + taken[run] * stride; };
  const int64_t per_byte = codes_per_byte(blocks.format);
  ahead.add(runs, divide_up(count / per_byte, Lookahead::kLine) + 1, [&](int64_t run) {
    return static_cast<const char*>(blocks.codes) + first_of(run) / per_byte;
  });
  ahead.add(runs, 1, [&](int64_t run) {
    return static_cast<const char*>(blocks.scales) +
           first_of(run) / block_size(blocks.format) * scale_bytes(blocks.format);
  });
}

/// Deals a row out to panels of whole vectors, which lie `stride` apart.
template <class Pointer>
void deal_vectors(Pointer row, int64_t columns, int64_t width, float* to, int64_t stride) {
  int64_t left = 0;
  for (; width == kTileColumns && left + width <= columns; left += width, to += stride) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTileColumns; i += kLanes) store(to + i, load(row + left + i, kLanes));
  }
  for_each_vector(left, columns,
                  [&](int64_t i, int64_t count) { store(to + i - left, load(row + i, count)); });
}

/// Copies rows from `begin` to `end` into bands, which take `kTileRows` columns each.
template <class Pointer>
void interleave(Pointer start, const Packer::Source from, int64_t begin, int64_t end, float* to) {
  for (int64_t left = 0; left < from.columns; left += kTileRows, to += from.rows * kInterleave) {
    const int64_t count = std::min(kInterleave, from.columns - left);
    const auto copy_rows = [&](const auto& copy) {
      for (int64_t row = begin; row < end; ++row) {
        copy(start + from.taken[row] * from.matrix.row_stride + left, to + row * kInterleave);
      }
    };
    if constexpr (std::is_same_v<Pointer, const float*>) {
      if (count == kInterleave) {
        copy_rows([](const float* values, float* at) {
          std::memcpy(at, values, kInterleave * sizeof(float));
        });
        continue;
      }
    }
    copy_rows([&](Pointer values, float* at) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec part = load(values + i, std::min(kLanes, count - i));
        std::memcpy(at + i, &part, std::min(kLanes, kInterleave) * sizeof(float));
      }
    });
  }
}

}  // namespace

Packer::Packer(const Source& from, int64_t width, float* to, int64_t calls)
    : from_(from),
      width_(width),
      to_(to),
      runs_(divide_up(from.rows, kRun)),
      pieces_(by_rows() ? from.rows : divide_up(from.columns, kLanes) * runs_),
      pace_(divide_up(pieces_ << 16, std::max<int64_t>(calls - 1, 1))) {}

void Packer::finish(Lookahead& ahead) {
  const int64_t lead = by_rows() ? 8 : 2;
  while (copied_ < pieces_) {
    fetch_up_to(copied_ + 2 * lead, ahead);
    ahead.fetch_down_to(0);
    copy_up_to(std::min(pieces_, copied_ + lead));
  }
}

void Packer::fetch_up_to(int64_t end, Lookahead& ahead) {
  const auto& [matrix, taken, rows, columns] = from_;
  end = std::clamp(end, fetched_, pieces_);
  const int64_t begin = std::exchange(fetched_, end);
  if (by_rows()) {
    return look_ahead_to(matrix, matrix.row_stride, taken.from(begin), end - begin, columns, ahead);
  }
  for (int64_t piece = begin; piece < end; ++piece) {
    const int64_t top = piece % runs_ * kRun;
    const int64_t left = piece / runs_ * kLanes;
    look_ahead_to(matrix.from(taken[top], left), matrix.column_stride, {},
                  std::min(kLanes, columns - left), std::min(kRun, rows - top), ahead);
  }
}

void Packer::copy_up_to(int64_t end) {
  const int64_t begin = std::exchange(copied_, end);
  const Source from = from_;
  if (!by_rows()) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t top = piece % runs_ * kRun;
      const int64_t left = piece / runs_ * kLanes;
      pack(from.matrix.from(from.taken[top], left), std::min(kRun, from.rows - top),
           std::min(kLanes, from.columns - left),
           to_ + (left - left % width_) * from.rows + top * width_ + left % width_, width_);
    }
    return;
  }
  with_reader(from.matrix, [&, width = width_, to = to_](auto start) {
    if (width == kTileRows) return interleave(start, from, begin, end, to);
    for (int64_t row = begin; row < end; ++row) {
      deal_vectors(start + from.taken[row] * from.matrix.row_stride, from.columns, width,
                   to + row * width, from.rows * width);
    }
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
