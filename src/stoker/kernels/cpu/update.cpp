#include "stoker/kernels/update.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "stoker/kernels/chunks.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/update_run.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// A small model has shorter chunks, so that it too fills many threads. A tiny one wakes none.
class Chunks {
 public:
  template <class Tensor>
  explicit Chunks(std::span<const Tensor> tensors) {
    extents_.reserve(tensors.size());
    for (const auto& tensor : tensors) extents_.push_back(last_ = last_.followed_by(tensor.size));
    if (last_.end() > kLongest) {
      length_ = std::clamp(round_up(last_.end() / 512, kPackedBlock), kLongest / 16, kLongest);
    }
  }

  int64_t count() const { return divide_up(last_.end(), length_); }

  void for_each_part(int64_t chunk, const auto& work) const {
    kernels::for_each_part(extents_.data(), extents_.size(), chunk * length_, length_, work);
  }

 private:
  static constexpr int64_t kLongest = 4 * kElementsPerTask;

  std::vector<Extent> extents_;
  Extent last_;
  int64_t length_ = kLongest;
};

static_assert(kPackedBlock % kLiveBlock == 0, "a chunk must start on a block of the map");

const uint8_t* blocks_from(const uint8_t* live_blocks, int64_t element) {
  return live_blocks ? live_blocks + element / kLiveBlock : nullptr;
}

/// Zeros add nothing, so the bits are the same with a map or without.
template <class Element>
double sum_of_squares(const Element* values, int64_t size, const uint8_t* live_blocks) {
  constexpr int64_t kStretch = 16 * kLiveBlock;  // Short sums keep the rounding error small.
  Vec total{};
  for (int64_t start = 0; start < size; start += kStretch) {
    Vec stretch{};
    for (int64_t begin = start; begin < std::min(size, start + kStretch); begin += kLiveBlock) {
      if (live_blocks && !live_blocks[begin / kLiveBlock]) continue;
      for_each_vector(begin, std::min(size, begin + kLiveBlock), [&](int64_t i, int64_t count) {
        if (!live_blocks) __builtin_prefetch(values + i + kStretch, 0, 2);
        const Vec value = load(values + i, count);
        stretch += value * value;
      });
    }
    total += stretch;
  }
  const float sum = sum_of_lanes(total);
  if (std::isfinite(sum)) return sum;
  // Huge but finite gradients overflow a float, and should be clipped rather than skipped.
  double wide = 0;
  for (int64_t i = 0; i < size; ++i) {
    const double value = load(values + i, 1)[0];
    wide += value * value;
  }
  return wide;
}

void update_average_only(const UpdateTarget& target, float one_minus_decay, int64_t begin,
                         int64_t end) {
  with_float_or_half(target.weight.format, [&]<class Element> {
    for_each_vector(begin, end,
                    [=, weight = target.weight.as<Element>(), average = target.average](
                        int64_t i, int64_t count) {
                      update_average(average + i, load(weight + i, count), one_minus_decay, count);
                    });
  });
}

bool is_low_precision(Array array) { return array && array.format != Format::f32; }

struct PairPrefetcher {
  void operator()(int64_t index) const {
    __builtin_prefetch(first.from(index).data, 0, 2);
    __builtin_prefetch(second.from(index).data, 0, 2);
  }

  Array first, second;
};

/// Takes a target that has low-precision arrays through the L1 cache, a block at a time.
class Fp32Staging {
 public:
  explicit Fp32Staging(const UpdateTarget& target) : target_(target) {}

  UpdateRun open(int64_t first, int64_t size) {
    first_ = first;
    UpdateRun run{size, widened(target_.weight, size, weight_),
                  widened(target_.gradient, size, gradient_),
                  blocks_from(target_.live_blocks, first)};
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!target_.state[s]) continue;
      run.state[s] =
          target_.state_is_packed ? state_[s].data() : widened(target_.state[s], size, state_[s]);
      if (!target_.state_is_packed) continue;
      prefetch(packed_block(s) + 2 * kPackedBytes, 0, 1, kPackedBytes);
      (s == 0 ? unpack_block<true> : unpack_block<false>)(packed_block(s), run.state[s]);
      std::fill(state_[s].begin() + size, state_[s].end(), 0.0F);
    }
    if (target_.average && !is_low_precision(target_.weight)) run.average = target_.average + first;
    return run;
  }

  void close(const UpdateRun& run, float one_minus_decay) {
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!run.state[s]) continue;
      const auto fetch = prefetcher(s);
      if (!target_.state_is_packed) {
        store_rounded(run.state[s], run.size, s + 1, target_.state[s]);
      } else if (s == 0) {
        pack_block<true>(run.state[s], noise(s + 1), packed_block(s), fetch);
      } else {
        pack_block<false>(run.state[s], noise(s + 1), packed_block(s), fetch);
      }
    }
    store_rounded(run.weight, run.size, 0, target_.weight);
    if (target_.average && !run.average)
      update_average_only(target_, one_minus_decay, first_, first_ + run.size);
  }

 private:
  using Buffer = std::array<float, kPackedBlock>;

  template <class Void>
  auto widened(ArrayOf<Void> array, int64_t size, Buffer& block) const
      -> decltype(array.template as<float>()) {
    if (!is_low_precision(array)) return array.template as<float>() + first_;
    with_float_or_half(array.format, [&]<class Half> {
      convert(array.template as<Half>() + first_, size, block.data());
    });
    return block.data();
  }

  void store_rounded(const float* values, int64_t size, int array, MutableArray to) const {
    if (to.format == Format::bf16)
      store_stochastic(values, size, noise(array), to.as<Bf16>() + first_);
    if (to.format == Format::f16)
      store_stochastic(values, size, noise(array), to.as<F16>() + first_);
  }

  Noise noise(int array) const {
    return {noise_key(target_.step_count.steps, target_.number, array), first_};
  }

  uint8_t* packed_block(int state) const {
    return target_.state[state].as<uint8_t>() + first_ / kPackedBlock * kPackedBytes;
  }

  /// Packing is arithmetic alone, and would leave the memory idle.
  PairPrefetcher prefetcher(int state) const {
    const int64_t ahead = first_ + 2 * kPackedBlock;
    if (state == 0) return {target_.weight.from(ahead), target_.gradient.from(ahead)};
    const Array other = target_.average ? Array(target_.average) : target_.gradient;
    return {other.from(ahead), other.from(ahead)};
  }

  const UpdateTarget target_;
  int64_t first_ = 0;
  alignas(64) Buffer weight_;
  Buffer gradient_;
  std::array<Buffer, rules::kMaxStates> state_;
};

template <class Rule>
void step_part(const Rule& rule, const UpdateTarget& target, const FusedUpdate& job, int64_t begin,
               int64_t end) {
  const auto step = rule.template step<VectorMath>(target.step_count);
  const auto wide_step = rule.template step<WideMath>(target.step_count);
  const bool staged = target.state_is_packed || is_low_precision(target.weight) ||
                      is_low_precision(target.gradient) ||
                      std::ranges::any_of(target.state, is_low_precision);
  const int64_t length = staged ? kPackedBlock : end - begin;
  Fp32Staging staging(target);
  for (int64_t first = begin; first < end; first += length) {
    const UpdateRun run = staging.open(first, std::min(length, end - first));
    step_run(step, wide_step, run, job);
    if (staged) staging.close(run, job.one_minus_decay);
  }
}

}  // namespace

template <>
void SumOfSquares::run<kIsa>() const {
  const Chunks chunks(tensors);
  std::vector<double> sums(chunks.count());
  for_each_task(chunks.count(), [&](int64_t chunk) {
    chunks.for_each_part(chunk, [&](size_t tensor, int64_t begin, int64_t end) {
      const Array values = tensors[tensor].values;
      sums[chunk] += with_float_or_half(values.format, [&]<class Element> {
        return sum_of_squares(values.as<Element>() + begin, end - begin,
                              blocks_from(tensors[tensor].live_blocks, begin));
      });
    });
  });
  *result = std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <>
void FusedUpdate::run<kIsa>() const {
  const Chunks chunks(targets);
  for_each_task(chunks.count(), [&](int64_t chunk) {
    chunks.for_each_part(chunk, [&](size_t index, int64_t begin, int64_t end) {
      const UpdateTarget& target = targets[index];
      if (!target.gradient) return update_average_only(target, one_minus_decay, begin, end);
      std::visit([&](const auto& rule) { step_part(rule, target, *this, begin, end); },
                 target.rule);
    });
  });
}

}  // namespace stoker::kernels
