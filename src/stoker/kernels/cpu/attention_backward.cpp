// With p the softmax, m the dropout factors and o the output:
//     dv += (p m)^T do        ds = p (m (do v^T) - rowsum(do o))
//     dq += scale ds k        dk += scale ds^T q        dbias = ds
//
// Each row of a gradient is summed by one task, in a fixed order.

#include <optional>

#include "stoker/kernels/attention.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/query_block.h"
#include "stoker/kernels/cpu/shuffle.h"

namespace stoker::kernels {
namespace {

bool is_zero_row(Array row, int64_t size) {
  return with_float_or_half(row.format,
                            [&]<class Element> { return all_zero(row.as<Element>(), size); });
}

bool rows_are_finite(ValueRows<const void> rows, int64_t count, int64_t size) {
  return with_float_or_half(rows.first.format, [&]<class Element> {
    for (int64_t row = 0; row < count; ++row) {
      if (!all_finite(rows[row].template as<Element>(), size)) return false;
    }
    return true;
  });
}

/// Rows of a gradient while they are summed in fp32: in place, or else in `scratch`.
class GradientSums {
 public:
  GradientSums(ValueRows<void> all, Interval rows, int64_t size, float* scratch)
      : gradient_(all.from(rows.begin)),
        rows_(rows),
        size_(size),
        sums_(is_in_place() ? MatrixOf<float>{gradient_.first.as<float>(), all.stride}
                            : MatrixOf<float>{scratch, padded(size)}) {
    zero_rows(sums_, rows.size(), size);
  }

  MatrixOf<float> from(int64_t row) const { return sums_.from(row - rows_.begin, 0); }

  void finish() const {
    if (is_in_place()) return;
    with_float_or_half(gradient_.first.format, [&]<class Element> {
      for (int64_t row = 0; row < rows_.size(); ++row) {
        convert(sums_.at(row, 0), size_, gradient_[row].template as<Element>());
      }
    });
  }

 private:
  bool is_in_place() const { return gradient_.first.format == Format::f32; }

  ValueRows<void> gradient_;
  Interval rows_;
  int64_t size_;
  MatrixOf<float> sums_;
};

bool is_fp32(const AttentionBackward& job) { return job.dk.rows.first.format == Format::f32; }

struct KeySums {
  GradientSums dk, dv;
};

/// The gradients that come of one head's queries.
class HeadBackward {
 public:
  /// Those of the keys and values are added to `of_keys`, unless it is null. The bias's comes with
  /// the queries'.
  HeadBackward(const AttentionBackward& job, int64_t sample, int64_t head, const KeySums* of_keys,
               bool of_queries)
      : job_(job),
        in_(job.input),
        sample_(sample),
        head_(head),
        of_keys_(of_keys),
        of_queries_(of_queries),
        output_(job.output.of(sample, head)),
        upstream_(job.output_gradient.of(sample, head)) {}

  void run(int64_t block, Interval keys, PackedKeys& packed) {
    const Interval all{block * kQueryBlock, std::min((block + 1) * kQueryBlock, in_.queries)};
    std::optional<GradientSums> dq;
    if (of_queries_) {
      dq.emplace(job_.dq.of(sample_, head_), all, in_.key_size,
                 AttentionWorkspace::of_thread().sums_by_query.data());
      if (job_.dbias.first.data) {
        zero_rows(job_.dbias.of(sample_, head_).from(all.begin, 0), all.size(), in_.keys);
      }
    }
    const Interval queries = in_.causal && keys.begin >= all.end ? Interval{} : live_queries(all);
    if (queries.size() > 0) add({in_, sample_, head_, queries, keys, packed}, dq);
    if (dq) dq->finish();
  }

 private:
  /// A gradient of zero still gives NaN if it meets a value that is not finite. Any such value
  /// shows in the query's output, unless it is in the query or a key and makes a score -infinity.
  bool is_dead(int64_t query) {
    if (!is_zero_row(upstream_[query], in_.value_size)) return false;
    if (!are_keys_finite_) {
      are_keys_finite_ = rows_are_finite(in_.k.of(sample_, head_ / in_.heads_per_key_head),
                                         in_.keys, in_.key_size);
    }
    return *are_keys_finite_ && rows_are_finite(output_.from(query), 1, in_.value_size) &&
           rows_are_finite(in_.q.of(sample_, head_).from(query), 1, in_.key_size);
  }

  Interval live_queries(Interval all) {
    while (all.begin < all.end && is_dead(all.end - 1)) --all.end;
    int64_t first = all.begin;
    while (first < all.end && is_dead(first)) ++first;
    return {first / kLanes * kLanes, all.end};
  }

  /// rowsum(do o)
  PerQuery row_sums_of(const QueryBlock& block) const {
    PerQuery sums{};
    with_float_or_half(output_.first.format, [&]<class Element> {
      for (int64_t query = 0; query < block.queries; ++query) {
        const Element* output = output_[block.top + query].template as<Element>();
        const Element* upstream = upstream_[block.top + query].template as<Element>();
        sums[query] = sum_over(in_.value_size, [&](int64_t i, int64_t count) {
          return load(output + i, count) * load(upstream + i, count);
        });
      }
    });
    return sums;
  }

  void add(QueryBlock block, const std::optional<GradientSums>& dq) const {
    const float* const normalisers =
        job_.normalisers + block.number * kNormalisersPerBlock + block.first_lane;
    const Tile& tile = block.tile;
    AttentionWorkspace& memory = block.memory;
    const ValueRows<const void> upstream = upstream_.from(block.top);
    const Matrix q_rows =
        pack_right(tile, across_depth(block.q, block.queries, in_.key_size), memory.q_rows.data());
    const Matrix do_rows = pack_right(tile, across_depth(upstream, block.queries, in_.value_size),
                                      memory.do_rows.data());
    const Matrix do_columns = pack_right(tile, along_depth(upstream, block.queries, in_.value_size),
                                         memory.do_columns.data());
    const PerQuery row_sums = row_sums_of(block);
    float* const ds = memory.ds.data();

    while (block.next_tile()) {
      tile.multiply(block.by_queries(PackedKeys::values, do_columns, ds));
      differentiate_softmax(block, normalisers, row_sums, ds);
      if (of_keys_) {
        block.add_over_queries(block.scores, do_rows, in_.value_size,
                               of_keys_->dv.from(block.left));
        block.add_over_queries(ds, q_rows, in_.key_size, of_keys_->dk.from(block.left), in_.scale);
      }
      if (!dq) continue;
      block.add_over_keys(ds, PackedKeys::keys, dq->from(block.top), in_.scale);
      if (!job_.dbias.first.data) continue;
      const MatrixOf<float> dbias = job_.dbias.of(sample_, head_).from(block.top, block.left);
      transpose<false>(static_cast<const float*>(ds), kQueryBlock, block.keys, block.queries,
                       dbias.data, dbias.row_stride);
    }
  }

  /// Turns the scores into p m, and `ds`, which holds do v^T, into ds.
  static void differentiate_softmax(const QueryBlock& block, const float* normalisers,
                                    const PerQuery& row_sums, float* ds) {
    float* const scores = block.scores;
    const int64_t keys = block.keys;
    const bool drops = block.drops();
    for (int64_t lane = 0; lane < block.lanes; lane += kLanes) {
      const Vec offset = load(normalisers + lane);
      const Vec inverse = load(normalisers + kQueryBlock + lane);
      const Vec row_sum = load(&row_sums[lane]);
      for (int64_t key = 0; key < keys; ++key) {
        const int64_t at = key * kQueryBlock + lane;
        const Vec p = exp(load(scores + at) - offset) * inverse;
        const Vec keep = drops ? block.keep_factor(key, lane) : splat(1);
        store(scores + at, p * keep);
        store(ds + at, p * (keep * load(ds + at) - row_sum));
      }
    }
  }

  const AttentionBackward& job_;
  const AttentionInput& in_;
  int64_t sample_, head_;
  const KeySums* of_keys_;
  bool of_queries_;
  ValueRows<const void> output_, upstream_;
  std::optional<bool> are_keys_finite_;
};

/// Sums these keys' gradients over all the queries of the heads that share them. If those are not
/// fp32, the sums wait in `scratch`, or if that is null in the workspace.
void for_keys(const AttentionBackward& job, int64_t number, Interval keys, bool with_queries,
              float* scratch = nullptr) {
  const AttentionInput& in = job.input;
  const int64_t group = in.heads_per_key_head;
  const int64_t sample = number / (in.heads / group);
  const int64_t key_head = number % (in.heads / group);
  if (!scratch) scratch = AttentionWorkspace::of_thread().sums_by_key.data();
  float* const second = scratch + (is_fp32(job) ? 0 : keys.size() * padded(in.key_size));
  const KeySums sums{{job.dk.of(sample, key_head), keys, in.key_size, scratch},
                     {job.dv.of(sample, key_head), keys, in.value_size, second}};
  const Tile::Use use(tile_for(in));
  PackedKeys packed(in, sample, key_head);
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    HeadBackward backward(job, sample, head, &sums, with_queries);
    for (int64_t block = 0; block * kQueryBlock < in.queries; ++block)
      backward.run(block, keys, packed);
  }
  sums.dk.finish();
  sums.dv.finish();
}

}  // namespace

template <>
void AttentionBackward::run<kIsa>() const {
  const int64_t key_heads = input.samples * input.heads / input.heads_per_key_head;
  const int64_t threads = thread_count();
  if (3 * key_heads >= 2 * round_up(key_heads, threads)) {
    const int64_t floats = input.keys * (padded(input.key_size) + padded(input.value_size));
    const bool fits =
        is_fp32(*this) || floats <= int64_t{std::tuple_size_v<AttentionWorkspace::ForKeys>};
    const auto scratch = fits ? nullptr : allocate_floats(key_heads * floats);
    return for_each_task(key_heads, [&](int64_t task) {
      for_keys(*this, task, {0, input.keys}, true, fits ? nullptr : scratch.get() + task * floats);
    });
  }

  // Too few heads for the threads. With the scores made twice, the keys' gradients can be split by
  // keys, and the queries' by queries. The sums, and so the bits, are the same.
  const Tile& tile = tile_for(input);
  const int64_t run =
      std::clamp<int64_t>(round_up(key_heads * input.keys / (4 * threads), tile.rows),
                          round_up<int64_t>(16, tile.rows), kKeyBlock);
  const int64_t runs = divide_up(input.keys, run);
  for_each_task(key_heads * runs, [&](int64_t task) {
    const int64_t first = task % runs * run;
    for_keys(*this, task / runs, {first, std::min(first + run, input.keys)}, false);
  });
  const int64_t blocks = divide_up(input.queries, kQueryBlock);
  for_each_task(input.samples * input.heads * blocks, [&](int64_t task) {
    const int64_t sample = task / blocks / input.heads;
    const int64_t head = task / blocks % input.heads;
    const Tile::Use use(tile);
    PackedKeys packed(input, sample, head / input.heads_per_key_head);
    HeadBackward(*this, sample, head, nullptr, /*of_queries=*/true)
        .run(blocks - 1 - task % blocks, {0, input.keys}, packed);
  });
}

}  // namespace stoker::kernels
