#include "stoker/kernels/attention.h"

#include "stoker/kernels/cpu/query_block.h"

namespace stoker::kernels {
namespace {

/// A query that has seen nothing yet subtracts zero, which keeps its weights at zero and not NaN.
Vec offset_of(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }

void scale_rows(MatrixOf<float> from, const PerQuery& factors, int64_t rows, int64_t columns,
                ValueRows<void> to) {
  with_float_or_half(to.first.format, [&]<class Element> {
    for (int64_t row = 0; row < rows; ++row) {
      const float* source = from.at(row, 0);
      Element* target = to.first.as<Element>() + row * to.stride;
      for_each_vector(0, columns, [=, factor = factors[row]](int64_t i, int64_t count) {
        store(target + i, load(source + i, count) * factor, count);
      });
    }
  });
}

/// The online softmax: each tile's weights are relative to the largest score so far, and what was
/// summed before shrinks when that rises.
void forward(QueryBlock block, ValueRows<void> output, float* normalisers) {
  const int64_t size = block.in.value_size;
  const MatrixOf<float> total{block.memory.sums_by_query.data(), padded(size)};
  zero_rows(total, block.queries, size);
  PerQuery largest;
  PerQuery sums{};
  PerQuery shrink{};
  largest.fill(-kInfinity);

  for (bool is_first = true; block.next_tile(); is_first = false) {
    const int64_t keys = block.keys;
    const bool drops = block.drops();
    for (int64_t lane = 0; lane < block.lanes; lane += kLanes) {
      float* const column = block.scores + lane;
      const Vec before = load(&largest[lane]);
      Vec top = before;
      for (int64_t key = 0; key < keys; key += 2) {
        const float* const other = column + std::min(key + 1, keys - 1) * kQueryBlock;
        top = max(max(load(column + key * kQueryBlock), load(other)), top);
      }
      const Vec offset = offset_of(top);
      Vec sum{};
      for (int64_t key = 0; key < keys; ++key) {
        const Vec weight = exp(load(column + key * kQueryBlock) - offset);
        sum += weight;
        store(column + key * kQueryBlock, drops ? weight * block.keep_factor(key, lane) : weight);
      }
      const Vec factor = exp(before - offset);
      store(&largest[lane], top);
      store(&shrink[lane], factor);
      store(&sums[lane], load(&sums[lane]) * factor + sum);
    }
    if (!is_first) scale_rows(total, shrink, block.queries, size, {total.data, total.row_stride});
    block.add_over_keys(block.scores, PackedKeys::values, total);
  }

  for (int64_t lane = 0; lane < kQueryBlock; lane += kLanes) {
    const Vec sum = load(&sums[lane]);
    const Vec inverse = sum == 0.0F ? Vec{} : 1.0F / sum;
    store(&sums[lane], inverse);
    store(normalisers + lane, offset_of(load(&largest[lane])));
    store(normalisers + kQueryBlock + lane, inverse);
  }
  scale_rows(total, sums, block.queries, size, output.from(block.top));
}

}  // namespace

template <>
void Attention::run<kIsa>() const {
  const int64_t blocks = divide_up(input.queries, kQueryBlock);
  // A task is a whole head if there are plenty, since its blocks then share their packed keys.
  const int64_t heads = input.samples * input.heads;
  const int64_t together = heads >= 8 * thread_count() ? blocks : 1;
  parallel_for(heads * blocks, together, [&](int64_t begin, int64_t end) {
    const int64_t sample = begin / blocks / input.heads;
    const int64_t head = begin / blocks % input.heads;
    const Tile::Use use(tile_for(input));
    PackedKeys packed(input, sample, head / input.heads_per_key_head);
    for (int64_t number = begin; number < end; ++number) {
      const int64_t top = number % blocks * kQueryBlock;
      const Interval queries{top, std::min(top + kQueryBlock, input.queries)};
      forward({input, sample, head, queries, {0, input.keys}, packed}, output.of(sample, head),
              normalisers + number * kNormalisersPerBlock);
    }
  });
}

}  // namespace stoker::kernels
