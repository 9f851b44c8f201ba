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
    const Band& band = band_;
    const int64_t left = columns_.begin;
    const int64_t columns = Whole ? kSide : columns_.size();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* const addend = band.addend.data ? band.addend[row] + left : nullptr;
      const auto result = [&](int64_t i, int64_t count) {
        return scale_and_add(band.alpha, sum_at((row - top_) * kSide + i, count),
                             addend ? load(addend + i, count) : Vec{});
      };
      const auto write = [&](auto* to) {
        for_each_vector(0, columns,
                        [&](int64_t i, int64_t count) { store(to + i, result(i, count), count); });
      };
      // The tile to the right comes next.
      if (addend) fetch<kSide>(addend + kSide);
      if (!band.rounded.data) {
        fetch<kSide>(band.c[row] + left + kSide);
        write(band.c[row] + left);
        continue;
      }
      uint16_t* const rounded = band.rounded[row] + left;
      fetch<kSide>(rounded + kSide);
      if (!kIsSplit && band.rounded_format == Format::bf16) {
        for (int64_t i = 0; i < columns; i += 2 * kLanes) {
          const int64_t count = std::min(2 * kLanes, columns - i);
          const Vec second = count > kLanes ? result(i + kLanes, count - kLanes) : Vec{};
          const Vec pairs = Encoding::along(result(i, std::min(count, kLanes)), second)[0];
          std::memcpy(rounded + i, &pairs, count * sizeof(uint16_t));
        }
      } else {
        band.rounded_format == Format::bf16 ? write(reinterpret_cast<Bf16*>(rounded))
                                            : write(reinterpret_cast<F16*>(rounded));
      }
    }
  }

  template <int64_t Count, class Element>
  static void fetch(const Element* values) {
    for (size_t i = 0; i < Count; i += Lookahead::kLine / sizeof(Element)) {
      __builtin_prefetch(values + i, 0, 2);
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
