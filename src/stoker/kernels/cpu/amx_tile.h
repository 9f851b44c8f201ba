#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "stoker/kernels/cpu/bf16_instructions.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/pair_packing.h"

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

/// Two registers of a times two of b make four of sums, which uses all eight.
template <class Instructions, class Encoding>
class AmxTile final : public Tile {
 public:
  constexpr AmxTile()
      : Tile({.rows = kSide,
              .columns = kSide,
              .column_unit = kAmxSide,
              .values_per_word = 2,
              .depth_unit = 2 * kAmxSide,
              .parts = kParts,
              .max_depth = kParts == 1 ? 512 : 192,
              .speed = kParts == 1 ? 8 : 2,
              .min_side = kParts == 1 ? 4 : 64,
              .min_depth = kParts == 1 ? 16 : 64}) {}

  void pack(const Runs& from, Interval rows, Interval columns, const Panels& to) const override {
    pack_pairs<Encoding>(from, rows, columns, to);
  }

  void multiply(const TileMatmul& matmul) const override {
    const Band all{.rows = matmul.rows,
                   .depth = matmul.depth,
                   .a = {matmul.a.data, matmul.a.row_stride},
                   .b = matmul.b,
                   .c = {matmul.c, matmul.c_stride},
                   .alpha = matmul.alpha,
                   .addend = {matmul.addend, matmul.addend_stride}};
    run(all, {0, matmul.columns}, matmul.b_stride, 1, [] {});
  }

  void multiply(const Band& band, Interval columns, PrefetchQueue& ahead) const override {
    const int64_t lines = ahead.size();
    const int64_t per_turn = divide_up(lines, divide_up(columns.size(), kSide) * turns(band.depth));
    run(band, columns, kSide, kParts * band.depth,
        [&ahead, lines, per_turn, line = int64_t{0}]() mutable {
          for (const int64_t end = std::min(line + per_turn, lines); line < end; ++line) {
            ahead.fetch_number(line);
          }
        });
    ahead.clear();
  }

 private:
  static constexpr int64_t kSide = AmxEpilogue<Encoding>::kSide;
  static constexpr int64_t kParts = std::tuple_size_v<typename Encoding::Parts>;
  enum Register : std::uint8_t { c00, c01, c10, c11, a0, a1, b0, b1 };

  void acquire() const override { Instructions::configure(); }
  void release() const override { Instructions::release(); }

  /// How often other work gets a turn in the course of a tile.
  static int64_t turns(int64_t depth) { return depth / kAmxSide * std::ssize(Encoding::kTerms); }

  /// The tile of b at column `left` starts `left * b_step` words in.
  [[gnu::flatten]] static void run(const Band& band, Interval columns, int64_t b_stride,
                                   int64_t b_step, auto meanwhile) {
    AmxEpilogue<Encoding> epilogue(band);
    // Fewer would not repay the call.
    const int64_t rows_per_turn = std::max<int64_t>(4, divide_up(kSide, turns(band.depth)));
    const auto turn = [&] {
      meanwhile();
      epilogue.advance(rows_per_turn);
    };
    for (int64_t top = 0; top < band.rows; top += kSide) {
      for (int64_t left = columns.begin; left < columns.end; left += kSide) {
        const Interval down{top, std::min(top + kSide, band.rows)};
        const Interval across{left, std::min(left + kSide, columns.end)};
        const Operands operands{{band.a[top], band.a.stride},
                                {band.b + left * b_step, b_stride},
                                band.depth,
                                down.size() > kAmxSide,
                                across.size() > kAmxSide};
        sum(operands, turn);
        store_sums(operands, epilogue.start(down, across));
      }
    }
    epilogue.advance(kSide);
  }

  struct Operands {
    Matrix a, b;
    int64_t depth;
    bool is_tall, is_wide;  ///< Whether there is work for the second register of each.
  };

  static void sum(const Operands operands, const auto& turn) {
    Instructions::template zero<c00>();
    Instructions::template zero<c01>();
    Instructions::template zero<c10>();
    Instructions::template zero<c11>();
    for (int64_t k = 0; k < operands.depth; k += kAmxSide) {
      [&]<size_t... Number>(std::index_sequence<Number...>) {
        ((add_term<Number>(operands, k), turn()), ...);
      }(std::make_index_sequence<Encoding::kTerms.size()>{});
    }
  }

  /// The registers are not renamed, so a load waits for all that read the last. Each comes as late
  /// as it can, and runs beside a multiply that does not need it.
  template <size_t Number>
  [[gnu::always_inline]] static void add_term(const Operands& operands, int64_t k) {
    constexpr SplitTerm kTerm = Encoding::kTerms[Number];
    constexpr SplitTerm kLoaded = Number == 0 ? SplitTerm{-1, -1} : Encoding::kTerms[Number - 1];
    constexpr bool kLoadsA = kTerm.a != kLoaded.a;
    constexpr bool kLoadsB = kTerm.b != kLoaded.b;
    const Matrix a = operands.a.from(0, kTerm.a * operands.depth + k);
    const Matrix b = operands.b.from(kTerm.b * operands.depth + k, 0);

    if (kLoadsB) Instructions::template stream<b0>(b.data, b.row_stride);
    if (kLoadsA) Instructions::template load<a0>(a.data, a.row_stride);
    Instructions::template multiply_add<c00, a0, b0>();
    if (operands.is_tall) {
      if (kLoadsA) Instructions::template load<a1>(a.at(kAmxSide, 0), a.row_stride);
      Instructions::template multiply_add<c10, a1, b0>();
    }
    if (!operands.is_wide) return;
    if (kLoadsB) Instructions::template stream<b1>(b.at(0, kAmxSide), b.row_stride);
    Instructions::template multiply_add<c01, a0, b1>();
    if (operands.is_tall) Instructions::template multiply_add<c11, a1, b1>();
  }

  static void store_sums(const Operands& operands, float* to) {
    float* const lower = to + kAmxSide * kSide;
    Instructions::template store<c00>(to, kSide);
    if (operands.is_tall) Instructions::template store<c10>(lower, kSide);
    if (!operands.is_wide) return;
    Instructions::template store<c01>(to + kAmxSide, kSide);
    if (operands.is_tall) Instructions::template store<c11>(lower + kAmxSide, kSide);
  }
};

}  // namespace stoker::kernels::inline STOKER_ISA
