#pragma once

// How a kernel on channels-last memory is cut into tasks, and how their sums are put together.

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "stoker/kernels/channelwise.h"
#include "stoker/kernels/cpu/formats.h"
#include "stoker/kernels/cpu/tap_table.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {

/// A vector's worth of channels in a few rows.
struct Strip {
  /// Calls `work(index)` for each row, and asks for what `arrays` hold a little further on.
  [[gnu::always_inline]] void for_each_row(const auto& work, const auto*... arrays) const {
    for (int64_t at = begin; at < end; at += stride) {
      (__builtin_prefetch(arrays + at + lead), ...);
      work(at);
    }
  }

  int64_t begin, end, stride, lead;
  int64_t column;  ///< Within the chunk.
  int64_t count;   ///< Of lanes.
};

/// Some rows and some channels of one sample.
struct ChannelChunk {
  static constexpr int64_t kStripRows = 8;

  /// Goes through memory in nearly its own order, a few rows at a time.
  [[gnu::always_inline]] void for_each_strip(const auto& visit) const {
    constexpr int64_t kLeadElements = 512;
    const int64_t lead = std::max(kStripRows, kLeadElements / columns) * stride;
    for (int64_t top = 0; top < rows; top += kStripRows) {
      const int64_t begin = start + top * stride;
      const int64_t end = start + std::min(rows, top + kStripRows) * stride;
      for_each_vector(0, columns, [&](int64_t column, int64_t count) {
        visit(Strip{begin + column, end, stride, lead, column, count});
      });
    }
  }

  int64_t start;  ///< In the tensor.
  int64_t entry;  ///< In a per-channel array.
  int64_t rows, columns, stride;
};

/// A sample is cut into bands of rows, low enough for sums in fp32, and blocks of channels. The
/// cuts depend on the shape alone. There are 2^n bands, so each of 2^m equal shares of the rows is
/// whole bands.
class ChannelChunks {
 public:
  static constexpr int64_t kWidest = 256;
  using Sums = float[kWidest];

  explicit ChannelChunks(const ChannelShape& shape)
      : shape_(shape),
        width_(round_up(divide_up(shape.channels, divide_up(shape.channels, kWidest)), 16)),
        blocks_(divide_up(shape.channels, width_)) {
    const int64_t max_rows = std::clamp<int64_t>(2 * kElementsPerTask / width_, 128, 384);
    bands_ = static_cast<int64_t>(std::min(std::bit_ceil<uint64_t>(divide_up(shape.rows, max_rows)),
                                           std::bit_floor<uint64_t>(shape.rows / shape.line)));
  }

  const ChannelShape& shape() const { return shape_; }
  int64_t width() const { return width_; }
  int64_t blocks() const { return blocks_; }
  int64_t bands() const { return bands_; }
  int64_t count() const { return shape_.samples * bands_ * blocks_; }

  Range channels_of(int64_t block) const { return Range::chunk(block, width_, shape_.channels); }

  Range rows_of(int64_t band) const {
    const Range lines = Range::share(band, bands_, shape_.rows / shape_.line);
    return {lines.first * shape_.line, lines.count * shape_.line};
  }

  ChannelChunk operator[](int64_t index) const {
    const int64_t sample = index / (bands_ * blocks_);
    const Range rows = rows_of(index / blocks_ % bands_);
    const Range channels = channels_of(index % blocks_);
    return {(sample * shape_.rows + rows.first) * shape_.channels + channels.first,
            sample * shape_.channels + channels.first, rows.count, channels.count, shape_.channels};
  }

  void for_each(const auto& work) const {
    for_each_task(count(), [&](int64_t index) { work((*this)[index]); });
  }

 private:
  ChannelShape shape_;
  int64_t width_, blocks_, bands_;
};

/// A few sums for each channel of each chunk.
class ChunkSums {
 public:
  static constexpr int kMaxArrays = 3;

  ChunkSums(const ChannelShape& shape, int arrays)
      : chunks_(shape),
        arrays_(arrays),
        parts_(allocate_floats(chunks_.count() * chunks_.width() * arrays)) {}

  const ChannelChunks& chunks() const { return chunks_; }

  /// `work(chunk, sums)` adds to zeroed arrays with an entry for each of the chunk's channels.
  void fill(int64_t index, const auto& work) const {
    alignas(64) ChannelChunks::Sums sums[kMaxArrays];
    for (int array = 0; array < arrays_; ++array) std::fill_n(sums[array], chunks_.width(), 0.0F);
    work(chunks_[index], sums);
    Vec* part = vectors(index * chunks_.width());
    for (int64_t c = 0; c < chunks_.width(); c += kLanes) {
      for (int array = 0; array < arrays_; ++array) *part++ = load(sums[array] + c);
    }
  }

  /// Calls `work(entry, count, for_each_band)` for each vector of channels. `for_each_band(add)`
  /// calls `add(rows, sums)` for its bands in order.
  void merge(const auto& work) const {
    const ChannelShape& shape = chunks_.shape();
    const int64_t bands = chunks_.bands();
    const int64_t per_sample = divide_up(shape.channels, kLanes);
    const int64_t padded = chunks_.blocks() * chunks_.width();
    for_each_row(shape.samples * per_sample, bands * arrays_ * kLanes, [&](int64_t task) {
      const int64_t sample = task / per_sample;
      const int64_t c = task % per_sample * kLanes;
      work(sample * shape.channels + c, std::min(kLanes, shape.channels - c), [&](const auto& add) {
        for (int64_t band = 0; band < bands; ++band) {
          add(chunks_.rows_of(band).count, vectors((sample * bands + band) * padded + c));
        }
      });
    });
  }

 private:
  Vec* vectors(int64_t column) const {
    return reinterpret_cast<Vec*>(parts_.get() + column * arrays_);
  }

  ChannelChunks chunks_;
  int arrays_;
  std::shared_ptr<float> parts_;
};

/// A norm's reduction, for a caller that says when each chunk is ready.
class NormSums {
 public:
  explicit NormSums(const ChannelMoments& job) : sums_(job.shape, 3), moments_(&job) {}
  explicit NormSums(const ChannelGradientSums& job) : sums_(job.norm.shape, 2), gradient_(&job) {}

  const ChannelChunks& chunks() const { return sums_.chunks(); }

  void add(int64_t chunk) const;
  void add_band(int64_t band) const {
    for (int64_t block = 0; block < chunks().blocks(); ++block)
      add(band * chunks().blocks() + block);
  }

  /// Writes the job's results, once every chunk has been added.
  void finish() const;

 private:
  ChunkSums sums_;
  const ChannelMoments* moments_ = nullptr;
  const ChannelGradientSums* gradient_ = nullptr;
};

template <class Job>
std::optional<NormSums> sums_for(const Job* job) {
  return job ? std::optional<NormSums>(*job) : std::nullopt;
}

using DoubleSums = std::array<double, kLanes>;

inline void add_to(float* sums, Vec value) { store(sums, load(sums) + value); }

/// Stores each of the sums that `ChunkSums::merge` hands over.
template <class... Targets>
auto adding_into(Targets... targets) {
  return [=](int64_t entry, int64_t count, const auto& for_each_band) {
    std::array<DoubleSums, sizeof...(Targets)> totals{};
    for_each_band([&](int64_t /*rows*/, const Vec* sums) {
      for (DoubleSums& total : totals) {
        const Vec sum = *sums++;
        for (int lane = 0; lane < kLanes; ++lane) total[lane] += sum[lane];
      }
    });
    const DoubleSums* total = totals.data();
    (std::copy_n((total++)->data(), count, targets + entry), ...);
  };
}

template <class Element>
Vec as_if_stored(Vec value) {
  if constexpr (std::is_same_v<Element, float>) {
    return value;
  } else {
    return Element::round(value);
  }
}

/// The same for a product. Adding zero keeps it from being fused with a later addition.
template <class Element>
Vec rounded_product(Vec product) {
  return as_if_stored<Element>(product + 0.0F);
}

}  // namespace stoker::kernels::inline STOKER_ISA
