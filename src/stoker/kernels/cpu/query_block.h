#pragma once

// Attention in tiles of 64 queries by up to 128 keys; the score matrix is never stored.
//
// A tile is held transposed, with a row for each key and the queries across the lanes. A query's
// maximum and sum over its keys are then plain vector operations.

#include <algorithm>
#include <array>

#include "stoker/kernels/attention.h"
#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/tile.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {

inline constexpr int64_t kKeyBlock = 128;

/// How attention divides a thread's workspace.
struct AttentionWorkspace {
  using ForKeys = std::array<float, 2 * kKeyBlock * kMaxHeadSize>;
  using ForQueries = std::array<float, kQueryBlock * kMaxHeadSize>;
  using ForScores = std::array<float, kKeyBlock * kQueryBlock>;

  static AttentionWorkspace& of_thread() {
    static_assert(sizeof(AttentionWorkspace) <= kWorkspaceFloats * sizeof(float));
    return *reinterpret_cast<AttentionWorkspace*>(workspace());
  }

  ForKeys packed_keys, sums_by_key;
  ForQueries q_columns, q_rows, do_columns, do_rows, sums_by_query;
  ForScores scores, bias, ds, packed_scores;
};

inline const Tile& tile_for(const AttentionInput& input) {
  return input.q.rows.first.format == Format::bf16 ? bf16_tile(input.features) : fma_tile();
}

/// Rows are padded to whole cache lines.
constexpr int64_t padded(int64_t size) { return round_up(size, 16); }

/// Rows whose values a matmul sums over.
inline Runs along_depth(ValueRows<const void> rows, int64_t count, int64_t size) {
  return {{rows.first, rows.stride}, {}, count, size, true};
}

/// Rows that a matmul sums over.
inline Runs across_depth(ValueRows<const void> rows, int64_t count, int64_t size) {
  return {{rows.first, rows.stride}, {}, count, size, false};
}

inline Matrix pack_left(const Tile& tile, const Runs& from, float* to) {
  const int64_t stride = padded(tile.words(from.depth()));
  tile.pack_whole(from, tile.left(to, from.depth(), stride));
  return {to, stride};
}

inline Matrix pack_right(const Tile& tile, const Runs& from, float* to) {
  const int64_t stride = padded(from.breadth());
  tile.pack_whole(from, tile.right(to, from.depth(), stride));
  return {to, stride};
}

/// One head's keys and values. If they all fit the workspace, each block of them is packed once for
/// all the queries of a task.
class PackedKeys {
 public:
  enum Which : std::uint8_t { keys, values };

  PackedKeys(const AttentionInput& input, int64_t sample, int64_t key_head)
      : tile_(tile_for(input)),
        rows_{input.k.of(sample, key_head), input.v.of(sample, key_head)},
        sizes_{input.key_size, input.value_size},
        all_fit_(divide_up(input.keys, kKeyBlock) * (room(keys) + room(values)) <=
                 std::ssize(memory_)) {}

  /// At most `kKeyBlock` rows, for the left of a matmul.
  Matrix left(Which which, Interval range) { return packed(which, range, true); }

  /// The same for the right of one that sums over them. Floats serve for both sides as they are.
  Matrix right(Which which, Interval range) { return packed(which, range, tile_.takes_floats()); }

 private:
  static constexpr int64_t kSizeUnit = 32;
  static constexpr int64_t kMaxBlocks = kMaxHeadSize / kSizeUnit;

  struct Entry {
    Interval range;
    Matrix matrix;
  };

  /// For floats, or for pairs on both sides.
  int64_t room(Which which) const { return kKeyBlock * round_up(sizes_[which], kSizeUnit); }

  Matrix packed(Which which, Interval range, bool is_left) {
    const int64_t block = all_fit_ ? range.begin / kKeyBlock : 0;
    Entry& entry = entries_[block][which][is_left];
    if (entry.range == range) return entry.matrix;
    float* const to = &memory_[block * (room(keys) + room(values)) + which * room(keys)];
    const ValueRows<const void> rows = rows_[which].from(range.begin);
    entry = {range, is_left ? pack_left(tile_, along_depth(rows, range.size(), sizes_[which]), to)
                            : pack_right(tile_, across_depth(rows, range.size(), sizes_[which]),
                                         to + room(which) / 2)};
    return entry.matrix;
  }

  const Tile& tile_;
  AttentionWorkspace::ForKeys& memory_ = AttentionWorkspace::of_thread().packed_keys;
  std::array<ValueRows<const void>, 2> rows_;
  std::array<int64_t, 2> sizes_;
  bool all_fit_;
  std::array<std::array<std::array<Entry, 2>, 2>, kMaxBlocks> entries_{};
};

using PerQuery = std::array<float, kQueryBlock>;

inline void zero_rows(MatrixOf<float> matrix, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    float* start = matrix.at(row, 0);
    for_each_vector(0, columns, [=](int64_t i, int64_t count) { store(start + i, Vec{}, count); });
  }
}

/// Queries of one block of one head, as they meet each block of keys in turn.
class QueryBlock {
 public:
  /// `of_queries` lies within one block, and begins at a whole vector.
  QueryBlock(const AttentionInput& input, int64_t sample, int64_t head, Interval of_queries,
             Interval of_keys, PackedKeys& packed)
      : in(input),
        tile(tile_for(input)),
        number((sample * input.heads + head) * divide_up(input.queries, kQueryBlock) +
               of_queries.begin / kQueryBlock),
        top(of_queries.begin),
        first_lane(top % kQueryBlock),
        queries(of_queries.end - top),
        lanes(round_up(queries, kLanes)),
        q(input.q.of(sample, head).from(top)),
        left(of_keys.begin),
        end_(input.causal ? std::min(of_keys.end, of_queries.end) : of_keys.end),
        first_row_((sample * input.heads + head) * input.queries + top),
        packed_(packed),
        visible_(input.visible.first.data ? input.visible.of(sample, head).at(top / kQueryBlock, 0)
                                          : nullptr),
        bias_(input.bias.first.data ? input.bias.of(sample, head).from(top, 0) : Matrix{}),
        q_columns_(
            pack_right(tile, along_depth(q, queries, in.key_size), memory.q_columns.data())) {}

  /// Moves to the next run of keys that any of the queries sees, packs them, and computes their
  /// scores, with -infinity where a key is hidden. False at the end.
  bool next_tile() {
    left += keys;
    while (left < end_ && seen_by(left) == 0) ++left;
    keys = std::min(kKeyBlock, end_ - left);
    while (keys > 0 && seen_by(left + keys - 1) == 0) --keys;
    if (keys <= 0) return false;

    TileMatmul matmul = by_queries(PackedKeys::keys, q_columns_, scores);
    matmul.alpha = in.scale;
    if (bias_.data) {
      pack(bias_.from(0, left).transposed(), keys, queries, memory.bias.data(), kQueryBlock);
      matmul.addend = memory.bias.data();
      matmul.addend_stride = kQueryBlock;
    }
    tile.multiply(matmul);
    hide_keys();
    if (drops()) gather_kept();
    return true;
  }

  bool drops() const { return in.kept != nullptr; }

  /// What dropout multiplies a vector of the tile by.
  Vec keep_factor(int64_t key, int64_t lane) const {
    const Words bits = load_words(&kept_[key >> 5][lane]);
    return (bits & (1U << (key & 31))) != 0 ? splat(in.keep_scale) : Vec{};
  }

  /// to = rows x columns: keys by queries.
  TileMatmul by_queries(PackedKeys::Which rows, Matrix columns, float* to) const {
    return {.rows = keys,
            .columns = lanes,
            .depth = tile.words(size_of(rows)),
            .a = packed_.left(rows, {left, left + keys}),
            .b = columns.data,
            .b_stride = columns.row_stride,
            .c = to,
            .c_stride = kQueryBlock};
  }

  /// to += alpha weights^T x rows: a row for each query.
  void add_over_keys(const float* weights, PackedKeys::Which rows, MatrixOf<float> to,
                     float alpha = 1) const {
    add(across_depth({weights, kQueryBlock}, keys, queries),
        packed_.right(rows, {left, left + keys}), size_of(rows), to, alpha);
  }

  /// to += alpha weights x rows: a row for each key.
  void add_over_queries(const float* weights, Matrix rows, int64_t size, MatrixOf<float> to,
                        float alpha = 1) const {
    add(along_depth({weights, kQueryBlock}, keys, queries), rows, size, to, alpha);
  }

  const AttentionInput& in;
  const Tile& tile;
  AttentionWorkspace& memory = AttentionWorkspace::of_thread();
  const int64_t number;  ///< Among all blocks of all heads.
  const int64_t top;
  const int64_t first_lane;  ///< Where `top` is in its block.
  const int64_t queries;
  const int64_t lanes;  ///< The queries, rounded up to whole vectors.
  const ValueRows<const void> q;
  float* const scores = memory.scores.data();
  int64_t left;  ///< The first key of the current tile.
  int64_t keys = 0;

 private:
  int64_t size_of(PackedKeys::Which rows) const {
    return rows == PackedKeys::keys ? in.key_size : in.value_size;
  }

  void add(const Runs& weights, Matrix rows, int64_t size, MatrixOf<float> to, float alpha) const {
    const Operand in_place = weights.is_along_depth ? weights.matrix : weights.matrix.transposed();
    const Matrix a = tile.takes_floats() ? in_place.as<float>()
                                         : pack_left(tile, weights, memory.packed_scores.data());
    tile.multiply(TileMatmul{weights.breadth(), size, tile.words(weights.depth()), a, rows.data,
                             rows.row_stride, to.data, to.row_stride, alpha}
                      .accumulate());
  }

  uint64_t seen_by(int64_t key) const {
    uint64_t bits = visible_ ? visible_[key] >> first_lane : ~uint64_t{0};
    if (in.causal && key > top) bits &= ~uint64_t{0} << (key - top);
    return bits & everyone();
  }

  uint64_t everyone() const { return ~uint64_t{0} >> (kQueryBlock - queries); }

  void hide_keys() {
    for (int64_t key = 0; key < keys; ++key) {
      const uint64_t bits = seen_by(left + key);
      if (bits == everyone()) continue;
      for (int64_t lane = 0; lane < lanes; lane += kLanes) {
        float* at = scores + key * kQueryBlock + lane;
        store(at, keep_lanes(static_cast<uint32_t>(bits >> lane), load(at), splat(-kInfinity)));
      }
    }
  }

  void gather_kept() {
    for (int64_t key = 0; key < keys; key += 32) {
      const int64_t last = std::min<int64_t>(31, keys - 1 - key);
      auto& words = kept_[key / 32];
      int64_t at = first_row_ * in.keys + left + key;
      for (int64_t query = 0; query < queries; ++query, at += in.keys) {
        const uint64_t both = uint64_t{in.kept[(at + last) >> 5]} << 32 | in.kept[at >> 5];
        words[query] = static_cast<uint32_t>(both >> (at & 31));
      }
      std::fill(words.begin() + queries, words.begin() + lanes, 0);
    }
  }

  const int64_t end_;
  const int64_t first_row_;  ///< Among all queries of all heads.
  PackedKeys& packed_;
  const uint64_t* const visible_;
  const Matrix bias_;
  const Matrix q_columns_;
  /// For each 32 keys of the tile, a word of the mask for each query.
  alignas(64) std::array<std::array<uint32_t, kQueryBlock>, kKeyBlock / 32> kept_;
};

}  // namespace stoker::kernels::inline STOKER_ISA
