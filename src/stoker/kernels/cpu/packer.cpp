#include "stoker/kernels/cpu/packer.h"

#include <algorithm>
#include <utility>

#include "stoker/kernels/cpu/dequantize.h"

namespace stoker::kernels::inline STOKER_ISA {
namespace {

/// A chunk is one row of words or, to be transposed, this many words of `kLanes` rows.
constexpr int64_t kChunkWidth = 64;

[[gnu::always_inline]] inline void queue_prefetches(const Runs runs, PrefetchQueue& ahead) {
  const Operand& matrix = runs.matrix;
  if (!matrix.blocks) {
    const int64_t size = bytes_of(matrix.values.format);
    const char* const start = matrix.values.as<char>();
    return ahead.add(runs.count, lines_of(start, matrix.row_stride * size, runs.length * size),
                     [&](int64_t run) { return start + runs.offset(run) * size; });
  }
  const QuantizedBlocks blocks = *matrix.blocks;
  const auto first_of = [&](int64_t run) { return matrix.first + runs.offset(run); };
  const int64_t per_byte = codes_per_byte(blocks.format);
  ahead.add(runs.count, divide_up(runs.length / per_byte, PrefetchQueue::kLine) + 1,
            [&](int64_t run) {
              return static_cast<const char*>(blocks.codes) + first_of(run) / per_byte;
            });
  ahead.add(runs.count, 1, [&](int64_t run) {
    return static_cast<const char*>(blocks.scales) +
           first_of(run) / block_size(blocks.format) * scale_bytes(blocks.format);
  });
}

/// One after another, so that the bits do not depend on how the runs were cut into chunks.
void add_runs(const Runs runs, float* sums) {
  with_any_element(runs.matrix.values.format, [&]<class Element> {
    for (int64_t run = 0; run < runs.count; ++run) {
      const Element* const values = runs.matrix.values.as<Element>() + runs.offset(run);
      for_each_vector(0, runs.length, [=](int64_t i, int64_t count) {
        store(sums + i, load(sums + i, count) + load(values + i, count), count);
      });
    }
  });
}

}  // namespace

Packer::Packer(const Tile& tile, const Runs& from, const Panels& to, int64_t calls, float* sums)
    : tile_(&tile),
      from_(from),
      to_(to),
      sums_(sums),
      height_(tile.height_of(from)),
      width_(tile.width_of(from)),
      chunks_(transposes() ? divide_up(height_, kLanes) * divide_up(width_, kChunkWidth) : height_),
      pace_(divide_up(chunks_ << 16, std::max<int64_t>(calls - 1, 1))) {}

void Packer::finish(PrefetchQueue& ahead) {
  const int64_t lead = transposes() ? 2 : 8;
  while (copied_ < chunks_) {
    fetch_up_to(copied_ + 2 * lead, ahead);
    ahead.fetch_down_to(0);
    copy_up_to(std::min(chunks_, copied_ + lead));
  }
}

void Packer::for_each_rectangle(Interval chunks, const auto& work) const {
  if (chunks.size() == 0) return;
  if (!transposes()) return work(chunks, Interval{0, width_});
  const int64_t across = divide_up(width_, kChunkWidth);
  for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    const int64_t top = chunk / across * kLanes;
    const int64_t left = chunk % across * kChunkWidth;
    work(Interval{top, std::min(top + kLanes, height_)},
         Interval{left, std::min(left + kChunkWidth, width_)});
  }
}

[[gnu::always_inline]] inline Runs Packer::runs_of(Interval rows, Interval columns) const {
  const auto in_values = [&](Interval words) {
    return Interval{std::min(words.begin * tile_->values_per_word, from_.depth()),
                    std::min(words.end * tile_->values_per_word, from_.depth())};
  };
  if (from_.is_along_depth) {
    columns = in_values(columns);
  } else {
    rows = in_values(rows);
  }
  return {from_.matrix.from(0, columns.begin), from_.taken.from(rows.begin), rows.size(),
          columns.size()};
}

void Packer::fetch_up_to(int64_t end, PrefetchQueue& ahead) {
  end = std::clamp(end, fetched_, chunks_);
  for_each_rectangle({std::exchange(fetched_, end), end}, [&](Interval rows, Interval columns) {
    queue_prefetches(runs_of(rows, columns), ahead);
  });
}

void Packer::copy_up_to(int64_t end) {
  for_each_rectangle({std::exchange(copied_, end), end}, [&](Interval rows, Interval columns) {
    tile_->pack(from_, rows, columns, to_);
    if (sums_) add_runs(runs_of(rows, columns), sums_ + columns.begin);
  });
}

}  // namespace stoker::kernels::inline STOKER_ISA
