#pragma once

#include <algorithm>
#include <array>

#include "stoker/kernels/cpu/bf16_instructions.h"
#include "stoker/kernels/cpu/pair_packing.h"
#include "stoker/kernels/cpu/scan.h"

namespace stoker::kernels::inline STOKER_ISA {

/// Takes the sums of an AMX tile to the result. The vector units do so a few rows at a time, while
/// AMX is busy with the next tile.
template <class Encoding>
class AmxEpilogue {
 public:
  static constexpr int64_t kSide = 2 * kAmxSide;

  explicit AmxEpilogue(const Band& band) : band_(band) {}

  /// Finishes the last tile, and returns the place for the sums of the next.
  float* start(Interval rows, Interval columns) {
    advance(kSide);
    top_ = rows.begin;
    rows_ = rows;
    columns_ = columns;
    is_redone_ = false;
    return sums_.data();
  }

  void advance(int64_t rows) {
    const Interval now{rows_.begin, std::min(rows_.begin + rows, rows_.end)};
    if (now.size() == 0) return;
    rows_.begin = now.end;
    columns_.size() == kSide ? finish<true>(now) : finish<false>(now);
  }

 private:
  static constexpr bool kIsSplit = std::is_same_v<Encoding, SplitPairs>;

  template <bool Whole>
  [[gnu::flatten, gnu::noinline]] void finish(Interval rows) {
    const int64_t columns = Whole ? kSide : columns_.size();
    if (!band_.rounded.data) return write_rows(rows, band_.c, by_vectors<float>(columns));
    if (band_.rounded_format == Format::f16) {
      return write_rows(rows, band_.rounded, by_vectors<F16>(columns));
    }
    if constexpr (kIsSplit) return write_rows(rows, band_.rounded, by_vectors<Bf16>(columns));
    // The encoding rounds two vectors at once.
    write_rows(rows, band_.rounded, [&](uint16_t* to, const auto& result) {
      for (int64_t i = 0; i < columns; i += 2 * kLanes) {
        const int64_t count = std::min(2 * kLanes, columns - i);
        const Vec second = count > kLanes ? result(i + kLanes, count - kLanes) : Vec{};
        const Vec pairs = Encoding::along(result(i, std::min(count, kLanes)), second)[0];
        std::memcpy(to + i, &pairs, count * sizeof(uint16_t));
      }
    });
  }

  template <class Element>
  static auto by_vectors(int64_t columns) {
    return [columns](void* to, const auto& result) {
      for_each_vector(0, columns, [&](int64_t i, int64_t count) {
        store(static_cast<Element*>(to) + i, result(i, count), count);
      });
    };
  }

  /// Calls `write(place, result)` for each row, where `result(column, count)` is a vector of it.
  template <class Element>
  void write_rows(Interval rows, const RowsOf<Element> to, const auto& write) {
    const RowsOf<const float> addends = band_.addend;
    const float alpha = band_.alpha;
    const int64_t left = columns_.begin;
    const int64_t top = top_;
    const auto each_row = [&](const auto& addend_of) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        Element* const place = to[row] + left;
        fetch_next(place);
        write(place, [&, addend = addend_of(row)](int64_t i, int64_t count) {
          return scale_and_add(alpha, sum_at((row - top) * kSide + i, count), addend(i, count));
        });
      }
    };
    if (!addends.data) {
      return each_row([](int64_t /*row*/) { return [](auto... /*place*/) { return Vec{}; }; });
    }
    each_row([&](int64_t row) {
      const float* const addend = addends[row] + left;
      if constexpr (!std::is_same_v<Element, float>) fetch_next(addend);
      return [addend](int64_t i, int64_t count) { return load(addend + i, count); };
    });
  }

  /// The same row of the tile to the right, which comes next.
  template <class Element>
  static void fetch_next(const Element* row) {
#pragma GCC unroll 2
    for (size_t i = 0; i < kSide; i += PrefetchQueue::kLine / sizeof(Element)) {
      __builtin_prefetch(row + kSide + i, 0, 2);
    }
  }

  /// Only the sums that splitting has spoilt are replaced, so that no element's bits depend on
  /// which others share its tile.
  Vec sum_at(int64_t place, int64_t count) {
    const Vec sum = load(&sums_[place], count);
    if constexpr (kIsSplit) {
      const Vec unscaled = sum * (1 / (SplitPairs::kScale * SplitPairs::kScale));
      if (is_zero(sum * 0.0F)) [[likely]] {
        return unscaled;
      }
      if (!std::exchange(is_redone_, true)) band_.in_fp32(columns_.begin, in_fp32_.data());
      return sum * 0.0F == 0.0F ? unscaled : load(&in_fp32_[place], count);
    }
    return sum;
  }

  alignas(64) std::array<float, kSide * kSide> sums_;
  alignas(64) std::array<float, kSide * kSide> in_fp32_;
  const Band& band_;
  int64_t top_ = 0;
  Interval rows_;  ///< Those that are not finished.
  Interval columns_;
  bool is_redone_ = false;
};

}  // namespace stoker::kernels::inline STOKER_ISA
