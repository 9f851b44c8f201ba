// Attention in tiles of 64 queries by up to 128 keys; the score matrix is never stored.
//
// A tile is held transposed, with a row for each key and the queries across the lanes. A query's
// maximum and sum over its keys are then plain vector operations.

#include "stoker/kernels/attention.h"

#include <algorithm>
#include <array>
#include <utility>

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/philox.h"
#include "stoker/kernels/cpu/tile.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

constexpr int64_t kKeyBlock = 128;
constexpr int64_t kTileFloats = kKeyBlock * kQueryBlock;
static_assert(3 * kTileFloats + (4 * kQueryBlock + 2 * kKeyBlock) * kMaxHeadSize <=
              kWorkspaceFloats);

using PerQuery = std::array<float, kQueryBlock>;

void zero_rows(MatrixOf<float> matrix, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    float* start = matrix.at(row, 0);
    for_each_vector(0, columns, [=](int64_t i, int64_t count) { store(start + i, Vec{}, count); });
  }
}

/// Hands out the thread's workspace piece by piece.
class Scratch {
 public:
  float* take(int64_t floats) { return std::exchange(unused_, unused_ + floats); }

 private:
  float* unused_ = workspace();
};

/// One block of queries of one head, as it meets each block of keys in turn.
class QueryBlock {
 public:
  QueryBlock(const AttentionInput& input, int64_t sample, int64_t head, int64_t block)
      : in(input),
        number((sample * input.heads + head) * divide_up(input.queries, kQueryBlock) + block),
        top(block * kQueryBlock),
        queries(std::min(kQueryBlock, input.queries - top)),
        lanes(round_up(queries, kLanes)),
        key_stride(round_up(input.key_size, kLanes)),
        value_stride(round_up(input.value_size, kLanes)),
        q(input.q.of(sample, head).from(top, 0)),
        scores(scratch.take(kTileFloats)),
        k_rows(scratch.take(kKeyBlock * key_stride)),
        v_rows(scratch.take(kKeyBlock * value_stride)),
        k_(input.k.of(sample, head / input.heads_per_key_head)),
        v_(input.v.of(sample, head / input.heads_per_key_head)),
        visible_(input.visible.first.data ? input.visible.of(sample, head).at(block, 0) : nullptr),
        bias_(input.bias.first.data ? input.bias.of(sample, head).from(top, 0) : Matrix{}),
        q_columns_(scratch.take(input.key_size * kQueryBlock)),
        bias_tile_(scratch.take(kTileFloats)) {
    pack(q.transposed(), in.key_size, queries, q_columns_, kQueryBlock);
  }

  /// Moves to the next run of keys that any of the queries sees, packs them, and computes their
  /// scores, with -infinity where a key is hidden. False at the end.
  bool next_tile() {
    const int64_t end = in.causal ? std::min(in.keys, top + queries) : in.keys;
    left += keys;
    while (left < end && seen_by(left) == 0) ++left;
    keys = std::min(kKeyBlock, end - left);
    while (keys > 0 && seen_by(left + keys - 1) == 0) --keys;
    if (keys <= 0) return false;

    pack(k_.from(left, 0), keys, in.key_size, k_rows, key_stride);
    pack(v_.from(left, 0), keys, in.value_size, v_rows, value_stride);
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
    return keep_lanes(bits_at(kept_.data(), key * kQueryBlock + lane), splat(in.keep_scale));
  }

  /// tile = rows x columns: keys by queries.
  Product by_queries(Matrix rows, int64_t depth, const float* columns, float* tile) const {
    return {keys, lanes, depth, rows, columns, kQueryBlock, tile, kQueryBlock};
  }

  /// to += tile^T x rows: a row for each query.
  void add_over_keys(const float* tile, const float* rows, int64_t size, MatrixOf<float> to) const {
    multiply(Product{queries,
                     size,
                     keys,
                     {tile, 1, kQueryBlock},
                     rows,
                     round_up(size, kLanes),
                     to.data,
                     to.row_stride}
                 .accumulate());
  }

  /// to += tile x rows: a row for each key.
  void add_over_queries(const float* tile, const float* rows, int64_t size,
                        MatrixOf<float> to) const {
    multiply(Product{keys,
                     size,
                     queries,
                     {tile, kQueryBlock, 1},
                     rows,
                     round_up(size, kLanes),
                     to.at(left, 0),
                     to.row_stride}
                 .accumulate());
  }

  Scratch scratch;
  const AttentionInput& in;
  const int64_t number;  ///< Among all blocks of all heads.
  const int64_t top, queries;
  const int64_t lanes;  ///< The queries, rounded up to whole vectors.
  const int64_t key_stride, value_stride;
  const Matrix q;
  float* const scores;
  float* const k_rows;
  float* const v_rows;
  int64_t left = 0;  ///< The first key of the current tile.
  int64_t keys = 0;

 private:
  uint64_t seen_by(int64_t key) const {
    uint64_t bits = visible_ ? visible_[key] : ~uint64_t{0};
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

  const Matrix k_, v_;
  const uint64_t* const visible_;
  const Matrix bias_;
  float* const q_columns_;
  float* const bias_tile_;
  std::array<uint32_t, 2 * kKeyBlock> kept_;
};

/// A query that has seen nothing yet subtracts zero, which keeps its weights at zero and not NaN.
Vec offset_of(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

void scale_rows(const float* from, int64_t from_stride, const PerQuery& factors, int64_t rows,
                int64_t columns, MatrixOf<float> to) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* source = from + row * from_stride;
    float* target = to.at(row, 0);
    for_each_vector(0, columns, [=, factor = factors[row]](int64_t i, int64_t count) {
      store(target + i, load(source + i, count) * factor, count);
    });
  }
}

/// The online softmax: each tile's weights are relative to the largest score so far, and what was
/// summed before shrinks when that rises.
void forward(QueryBlock block, MatrixOf<float> output, float* normalisers) {
  const int64_t size = block.in.value_size;
  const MatrixOf<float> total{block.scratch.take(kQueryBlock * block.value_stride),
                              block.value_stride};
  zero_rows(total, block.queries, size);
  PerQuery largest;
  PerQuery sums{};
  PerQuery shrink{};
  largest.fill(-kInfinity);

  for (bool is_first = true; block.next_tile(); is_first = false) {
    const int64_t keys = block.keys;
    for (int64_t lane = 0; lane < block.lanes; lane += kLanes) {
      float* const column = block.scores + lane;
      const Vec before = load(&largest[lane]);
      Vec top = before;
      for (int64_t key = 0; key < keys; ++key) top = max(load(column + key * kQueryBlock), top);
      const Vec offset = offset_of(top);
      Vec sum{};
      for (int64_t key = 0; key < keys; ++key) {
        const Vec weight = exp(load(column + key * kQueryBlock) - offset);
        sum += weight;
        store(column + key * kQueryBlock,
              block.drops() ? weight * block.keep_factor(key, lane) : weight);
      }
      const Vec factor = exp(before - offset);
      store(&largest[lane], top);
      store(&shrink[lane], factor);
      store(&sums[lane], load(&sums[lane]) * factor + sum);
    }
    if (!is_first) scale_rows(total.data, total.row_stride, shrink, block.queries, size, total);
    block.add_over_keys(block.scores, block.v_rows, size, total);
  }

  for (int64_t lane = 0; lane < kQueryBlock; lane += kLanes) {
    const Vec sum = load(&sums[lane]);
    const Vec inverse = sum == 0.0F ? Vec{} : 1.0F / sum;
    store(&sums[lane], inverse);
    store(normalisers + lane, offset_of(load(&largest[lane])));
    store(normalisers + kQueryBlock + lane, inverse);
  }
  scale_rows(total.data, total.row_stride, sums, block.queries, size, output.from(block.top, 0));
}

struct HeadGradients {
  Matrix output, output_gradient;
  MatrixOf<float> dq, dk, dv;
};

/// With p the softmax, m the dropout factors and o the output:
///     dv += (p m)^T do        ds = p (m (do v^T) - rowsum(do o)) scale
///     dq += ds k              dk += ds^T q
void backward(QueryBlock block, const HeadGradients& head, const float* all_normalisers) {
  const AttentionInput& in = block.in;
  const float* const normalisers = all_normalisers + block.number * kNormalisersPerBlock;
  const Matrix upstream = head.output_gradient.from(block.top, 0);
  float* const q_rows = block.scratch.take(kQueryBlock * block.key_stride);
  float* const do_rows = block.scratch.take(kQueryBlock * block.value_stride);
  float* const do_columns = block.scratch.take(in.value_size * kQueryBlock);
  float* const ds = block.scratch.take(kTileFloats);
  pack(block.q, block.queries, in.key_size, q_rows, block.key_stride);
  pack(upstream, block.queries, in.value_size, do_rows, block.value_stride);
  pack(Matrix{do_rows, 1, block.value_stride}, in.value_size, block.queries, do_columns,
       kQueryBlock);
  PerQuery row_sums{};
  for (int64_t query = 0; query < block.queries; ++query) {
    const float* output = head.output.at(block.top + query, 0);
    row_sums[query] = sum_over(in.value_size, [&](int64_t i, int64_t count) {
      return load(output + i, count) * load(do_rows + query * block.value_stride + i);
    });
  }
  const MatrixOf<float> dq = head.dq.from(block.top, 0);
  zero_rows(dq, block.queries, in.key_size);

  while (block.next_tile()) {
    multiply(block.by_queries({block.v_rows, block.value_stride}, in.value_size, do_columns, ds));
    const int64_t keys = block.keys;
    const float scale = in.scale;
    for (int64_t lane = 0; lane < block.lanes; lane += kLanes) {
      const Vec offset = load(normalisers + lane);
      const Vec inverse = load(normalisers + kQueryBlock + lane);
      const Vec row_sum = load(&row_sums[lane]);
      for (int64_t key = 0; key < keys; ++key) {
        const int64_t at = key * kQueryBlock + lane;
        const Vec p = exp(load(block.scores + at) - offset) * inverse;
        const Vec keep = block.drops() ? block.keep_factor(key, lane) : splat(1);
        store(block.scores + at, p * keep);
        store(ds + at, p * (keep * load(ds + at) - row_sum) * scale);
      }
    }
    block.add_over_queries(block.scores, do_rows, in.value_size, head.dv);
    block.add_over_queries(ds, q_rows, in.key_size, head.dk);
    block.add_over_keys(ds, block.k_rows, in.key_size, dq);
  }
}

}  // namespace

template <>
void Attention::run<kIsa>() const {
  const int64_t blocks = divide_up(input.queries, kQueryBlock);
  for_each_task(input.samples * input.heads * blocks, [&](int64_t task) {
    const int64_t sample = task / blocks / input.heads;
    const int64_t head = task / blocks % input.heads;
    forward({input, sample, head, task % blocks}, output.of(sample, head),
            normalisers + task * kNormalisersPerBlock);
  });
}

template <>
void AttentionBackward::run<kIsa>() const {
  // A task owns one head of dk and dv, so that its sums have a fixed order.
  const int64_t group = input.heads_per_key_head;
  const int64_t key_heads = input.heads / group;
  for_each_task(input.samples * key_heads, [&](int64_t task) {
    const int64_t sample = task / key_heads;
    const int64_t key_head = task % key_heads;
    zero_rows(dk.of(sample, key_head), input.keys, input.key_size);
    zero_rows(dv.of(sample, key_head), input.keys, input.value_size);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      const HeadGradients gradients{output.of(sample, head), output_gradient.of(sample, head),
                                    dq.of(sample, head), dk.of(sample, key_head),
                                    dv.of(sample, key_head)};
      for (int64_t block = 0; block * kQueryBlock < input.queries; ++block) {
        backward({input, sample, head, block}, gradients, normalisers);
      }
    }
  });
}

}  // namespace stoker::kernels
