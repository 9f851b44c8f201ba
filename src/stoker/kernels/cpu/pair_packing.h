#pragma once

// Packing for tiles that multiply pairs of bf16. An encoding turns 2 x `kLanes` values into a
// vector of words for each of its parts: `along` pairs neighbours in the vectors that it is given,
// and `across` each lane of one with the same lane of the other.

#include <algorithm>
#include <array>
#include <utility>

#include "stoker/kernels/cpu/dequantize.h"
#include "stoker/kernels/cpu/shuffle.h"
#include "stoker/kernels/cpu/tile.h"

namespace stoker::kernels::inline STOKER_ISA {

/// The parts of a and of b in one of the products that make up a b.
struct SplitTerm {
  int a, b;
};

/// Each value is rounded to bf16.
template <class Instructions>
struct RoundedPairs {
  using Parts = std::array<Vec, 1>;
  static constexpr std::array kTerms{SplitTerm{0, 0}};

  static Parts along(Vec first, Vec second) { return {Instructions::round(first, second)}; }

  static Parts across(Vec even, Vec odd) {
    using Halves [[gnu::vector_size(kLanes * 4)]] = uint16_t;
    const auto halves = std::bit_cast<Halves>(Instructions::round(even, odd));
    return [&]<int... Place>(std::integer_sequence<int, Place...>) {
      return Parts{std::bit_cast<Vec>(
          __builtin_shufflevector(halves, halves, (Place / 2 + Place % 2 * kLanes)...))};
    }(std::make_integer_sequence<int, 2 * kLanes>{});
  }
};

/// Each fp32 value is the exact sum of three bf16 parts, and the six largest of their nine products
/// are as accurate as fp32 (Henry, Tang and Heinecke, arXiv 1904.06376).
///
/// The tiles take a subnormal number for zero. So values are scaled first, until no part of any
/// float is subnormal, nor any product that fp32 could hold. What can then go wrong is overflow, or
/// an infinity among the operands, and either leaves a sum that is not finite.
struct SplitPairs {
  using Parts = std::array<Vec, 3>;
  static constexpr float kScale = 0x1p24F;

  /// Each shares an operand with the one before.
  static constexpr std::array kTerms{SplitTerm{0, 2}, SplitTerm{0, 1}, SplitTerm{1, 1},
                                     SplitTerm{1, 0}, SplitTerm{2, 0}, SplitTerm{0, 0}};

  static Parts along(Vec first, Vec second) {
    const auto [even, odd] = unzip(first, second);
    return across(even, odd);
  }

  static Parts across(Vec even, Vec odd) {
    const Parts low = split(even);
    const Parts high = split(odd);
    const auto paired = [&](int part) {
      return from_bits(bits_of(low[part]) >> 16 | (bits_of(high[part]) & 0xffff0000U));
    };
    return {paired(0), paired(1), paired(2)};
  }

 private:
  /// A NaN may be lost from the first two parts, but stays in the last.
  static Parts split(Vec value) {
    const auto leading = [](Vec x) { return from_bits((bits_of(x) + 0x8000U) & 0xffff0000U); };
    const Vec scaled = value * kScale;
    const Vec rest = scaled - leading(scaled);
    return {leading(scaled), leading(rest), rest - leading(rest)};
  }
};

/// Whether an encoding of what `Pointer` reads is its own bits.
template <class Encoding, class Pointer>
inline constexpr bool kIsCopy =
    std::is_same_v<Pointer, const Bf16*> && Encoding::kTerms.size() == 1;

/// Writes the words of `from` as they lie, with the rectangle's corner at the start of `to`.
template <class Encoding, class Pointer>
[[gnu::flatten]] void encode(Pointer start, const Runs from, Interval rows, Interval columns,
                             const Panels to) {
  using Parts = typename Encoding::Parts;
  const auto write = [&](float* at, const Parts& parts) {
#pragma GCC unroll 4
    for (size_t part = 0; part < parts.size(); ++part) {
      store(at + part * to.part_stride, parts[part]);
    }
  };

  const auto encode_run = [&](Pointer run, float* at) {
    const auto load_rest = [&](int64_t i) {
      return i < from.length ? load(run + i, std::min(kLanes, from.length - i)) : Vec{};
    };
    int64_t i = 2 * columns.begin;
    for (const int64_t end = std::min(2 * columns.end, from.length); i + 2 * kLanes <= end;
         i += 2 * kLanes, at += kLanes) {
      if constexpr (kIsCopy<Encoding, Pointer>) {
        Vec pairs;
        std::memcpy(&pairs, run + i, sizeof pairs);
        store(at, pairs);
      } else {
        write(at, Encoding::along(load(run + i, kLanes), load(run + i + kLanes, kLanes)));
      }
    }
    for (; i < 2 * columns.end; i += 2 * kLanes, at += kLanes) {
      write(at, Encoding::along(load_rest(i), load_rest(i + kLanes)));
    }
  };

  const auto encode_two_runs = [&](int64_t first, float* panel) {
    const auto scatter = [&](const auto& words_at) {
      int64_t in_panel = 0;
      for_each_vector(columns.begin, columns.end, [&](int64_t i, int64_t count) {
        write(panel + in_panel, words_at(i, count));
        in_panel += kLanes;
        if (in_panel < to.width) return;
        in_panel = 0;
        panel += to.panel_stride;
      });
    };
    if (first >= from.count) return scatter([](auto... /*place*/) { return Parts{}; });
    const bool has_odd = first + 1 < from.count;
    const Pointer even = start + from.offset(first);
    const Pointer odd = has_odd ? start + from.offset(first + 1) : even;
    scatter([&](int64_t i, int64_t count) {
      if constexpr (kIsCopy<Encoding, Pointer>) {
        const Words high = has_odd ? load_codes(&odd[i].code, count) << 16 : Words{};
        return Parts{from_bits(load_codes(&even[i].code, count) | high)};
      } else {
        return Encoding::across(load(even + i, count), has_odd ? load(odd + i, count) : Vec{});
      }
    });
  };

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* const at = to.words + (row - rows.begin) * to.width;
    from.is_along_depth ? encode_run(start + from.offset(row), at) : encode_two_runs(2 * row, at);
  }
}

/// `Tile::pack` for an encoding.
template <class Encoding>
void pack_pairs(const Runs& from, Interval rows, Interval columns, const Panels& to) {
  Operand matrix = from.matrix;
  // The encoding rounds, and faster.
  if (matrix.values.format == Format::f32_as_bf16) matrix.values.format = Format::f32;
  const auto encode_into = [&](Interval some_rows, Interval some_columns, const Panels& place) {
    with_reader(matrix,
                [&](auto start) { encode<Encoding>(start, from, some_rows, some_columns, place); });
  };
  if (from.is_along_depth == to.is_along_depth) {
    Panels rest = to;
    rest.words += rows.begin * to.width;
    return encode_into(rows, columns, rest);
  }

  constexpr int64_t kWidth = 64;
  constexpr int64_t kParts = std::tuple_size_v<typename Encoding::Parts>;
  alignas(64) std::array<float, kParts * kLanes * kWidth> words;
  for (int64_t top = rows.begin; top < rows.end; top += kLanes) {
    for (int64_t left = columns.begin; left < columns.end; left += kWidth) {
      const Interval down{top, std::min(top + kLanes, rows.end)};
      const Interval across{left, std::min(left + kWidth, columns.end)};
      encode_into(down, across, {words.data(), kWidth, 0, kLanes * kWidth});
      for (int64_t part = 0; part < kParts; ++part) {
        transpose<true>(std::as_const(words).data() + part * kLanes * kWidth, kWidth, down.size(),
                        across.size(), to.at(left, top) + part * to.part_stride, to.width);
      }
    }
  }
}

}  // namespace stoker::kernels::inline STOKER_ISA
