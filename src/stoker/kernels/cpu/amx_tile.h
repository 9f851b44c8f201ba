#pragma once

#include <algorithm>
#include <utility>

#include "stoker/kernels/cpu/amx_epilogue.h"

namespace stoker::kernels::inline STOKER_ISA {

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
