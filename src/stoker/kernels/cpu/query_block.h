#pragma once

// Attention in tiles of 64 queries by up to 128 keys; the score matrix is never stored.
//
// A tile is held transposed, with a row for each key and the queries across the lanes. A query's
// maximum and sum over its keys are then plain vector operations.

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "stoker/kernels/attention.h"
#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/philox.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels::inline STOKER_ISA {

inline constexpr int64_t kKeyBlock = 128;
inline constexpr int64_t kTileFloats = kKeyBlock * kQueryBlock;
inline constexpr int64_t kPackedKeyFloats = 2 * kKeyBlock * kMaxHeadSize;
static_assert(kPackedKeyFloats + 3 * kTileFloats + 4 * kQueryBlock * kMaxHeadSize <=
              kWorkspaceFloats);

using PerQuery = std::array<float, kQueryBlock>;

inline void zero_rows(MatrixOf<float> matrix, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    float* start = matrix.at(row, 0);
    for_each_vector(0, columns, [=](int64_t i, int64_t count) { store(start + i, Vec{}, count); });
  }
}

/// One head's keys and values, at the start of the thread's workspace. If they all fit, each is
/// packed once for all the queries of a task.
class PackedKeys {
 public:
  PackedKeys(const AttentionInput& input, int64_t sample, int64_t key_head)
      : in_(input),
        k_(input.k.of(sample, key_head)),
        v_(input.v.of(sample, key_head)),
        key_stride_(round_up(input.key_size, kLanes)),
        value_stride_(round_up(input.value_size, kLanes)),
        room_(input.keys * (key_stride_ + value_stride_) <= kPackedKeyFloats ? input.keys
                                                                             : kKeyBlock) {}

  /// The rows of at most `kKeyBlock` keys, and those of their values.
  std::pair<const float*, const float*> rows(int64_t first, int64_t count) {
    if (first < begin_ || first > end_ || first + count > begin_ + room_) begin_ = end_ = first;
    if (const int64_t more = first + count - end_; more > 0) {
      pack(k_.from(end_, 0), more, in_.key_size, key_row(end_), key_stride_);
      pack(v_.from(end_, 0), more, in_.value_size, value_row(end_), value_stride_);
      end_ += more;
    }
    return {key_row(first), value_row(first)};
  }

 private:
  float* key_row(int64_t key) const { return memory_ + (key - begin_) * key_stride_; }
  float* value_row(int64_t key) const {
    return memory_ + room_ * key_stride_ + (key - begin_) * value_stride_;
  }

  const AttentionInput& in_;
  Matrix k_, v_;
  int64_t key_stride_, value_stride_;
  int64_t room_;
  float* memory_ = workspace();
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

/// Hands out the rest of the workspace piece by piece.
class Scratch {
 public:
  float* take(int64_t floats) { return std::exchange(unused_, unused_ + floats); }

 private:
  float* unused_ = workspace() + kPackedKeyFloats;
};

struct Range {
  int64_t begin, end;
};

/// Queries of one block of one head, as they meet each block of keys in turn.
class QueryBlock {
 public:
  /// `of_queries` lies within one block, and begins at a whole vector.
  QueryBlock(const AttentionInput& input, int64_t sample, int64_t head, Range of_queries,
             Range of_keys, PackedKeys& packed)
      : in(input),
        number((sample * input.heads + head) * divide_up(input.queries, kQueryBlock) +
               of_queries.begin / kQueryBlock),
        top(of_queries.begin),
        first_lane(top % kQueryBlock),
        queries(of_queries.end - top),
        lanes(round_up(queries, kLanes)),
        key_stride(round_up(input.key_size, kLanes)),
        value_stride(round_up(input.value_size, kLanes)),
        q(input.q.of(sample, head).from(top, 0)),
        scores(scratch.take(kTileFloats)),
        left(of_keys.begin),
        end_(input.causal ? std::min(of_keys.end, of_queries.end) : of_keys.end),
        packed_(packed),
        visible_(input.visible.first.data ? input.visible.of(sample, head).at(top / kQueryBlock, 0)
                                          : nullptr),
        bias_(input.bias.first.data ? input.bias.of(sample, head).from(top, 0) : Matrix{}),
        q_columns_(scratch.take(input.key_size * kQueryBlock)),
        bias_tile_(scratch.take(kTileFloats)) {
    pack(q.transposed(), in.key_size, queries, q_columns_, kQueryBlock);
  }

  /// Moves to the next run of keys that any of the queries sees, packs them, and computes their
  /// scores, with -infinity where a key is hidden. False at the end.
  bool next_tile() {
    left += keys;
    while (left < end_ && seen_by(left) == 0) ++left;
    keys = std::min(kKeyBlock, end_ - left);
    while (keys > 0 && seen_by(left + keys - 1) == 0) --keys;
    if (keys <= 0) return false;

    std::tie(k_rows, v_rows) = packed_.rows(left, keys);
    Product product = by_queries({k_rows, key_stride}, in.key_size, q_columns_, scores);
    product.alpha = in.scale;
    if (bias_.data) {
      pack(bias_.from(0, left).transposed(), keys, queries, bias_tile_, kQueryBlock);
      product.addend = bias_tile_;
      product.addend_stride = kQueryBlock;
    }
    multiply(product);
    hide_keys();
    if (drops()) draw_words(in.kept, 2 * (number * in.keys + left), 2 * keys, kept_.data());
    return true;
  }

  bool drops() const { return in.keep_scale != 0; }

  /// What dropout multiplies a vector of the tile by.
  Vec keep_factor(int64_t key, int64_t lane) const {
    return keep_lanes(bits_at(kept_.data(), key * kQueryBlock + first_lane + lane),
                      splat(in.keep_scale));
  }

  /// tile = rows x columns: keys by queries.
  Product by_queries(Matrix rows, int64_t depth, const float* columns, float* tile) const {
    return {keys, lanes, depth, rows, columns, kQueryBlock, tile, kQueryBlock};
  }

  /// to += alpha tile^T x rows: a row for each query.
  void add_over_keys(const float* tile, const float* rows, int64_t size, MatrixOf<float> to,
                     float alpha = 1) const {
    multiply(Product{queries,
                     size,
                     keys,
                     {tile, 1, kQueryBlock},
                     rows,
                     round_up(size, kLanes),
                     to.data,
                     to.row_stride,
                     alpha}
                 .accumulate());
  }

  /// to += alpha tile x rows: a row for each key.
  void add_over_queries(const float* tile, const float* rows, int64_t size, MatrixOf<float> to,
                        float alpha = 1) const {
    multiply(Product{keys,
                     size,
                     queries,
                     {tile, kQueryBlock, 1},
                     rows,
                     round_up(size, kLanes),
                     to.at(left, 0),
                     to.row_stride,
                     alpha}
                 .accumulate());
  }

  Scratch scratch;
  const AttentionInput& in;
  const int64_t number;  ///< Among all blocks of all heads.
  const int64_t top;
  const int64_t first_lane;  ///< Where `top` is in its block.
  const int64_t queries;
  const int64_t lanes;  ///< The queries, rounded up to whole vectors.
  const int64_t key_stride, value_stride;
  const Matrix q;
  float* const scores;
  const float* k_rows = nullptr;
  const float* v_rows = nullptr;
  int64_t left;  ///< The first key of the current tile.
  int64_t keys = 0;

 private:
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

  const int64_t end_;
  PackedKeys& packed_;
  const uint64_t* const visible_;
  const Matrix bias_;
  float* const q_columns_;
  float* const bias_tile_;
  std::array<uint32_t, 2 * kKeyBlock> kept_;
};

}  // namespace stoker::kernels::inline STOKER_ISA
