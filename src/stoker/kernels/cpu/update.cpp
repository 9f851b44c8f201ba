#include "stoker/kernels/update.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "stoker/kernels/chunks.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/cpu/narrow_state.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

constexpr int64_t kChunk = 4 * kElementsPerTask;

class Chunks {
 public:
  template <class Tensor>
  explicit Chunks(std::span<const Tensor> tensors) {
    extents_.reserve(tensors.size());
    for (const auto& tensor : tensors) extents_.push_back(last_ = last_.followed_by(tensor.size));
  }

  int64_t count() const { return divide_up(last_.end(), kChunk); }

  void for_each_part(int64_t chunk, const auto& work) const {
    kernels::for_each_part(extents_.data(), extents_.size(), chunk * kChunk, kChunk, work);
  }

 private:
  std::vector<Extent> extents_;
  Extent last_;
};

template <class Element>
double sum_of_squares(const Element* values, int64_t size) {
  const float sum = sum_over(size, [&](int64_t i, int64_t count) {
    const Vec value = load(values + i, count);
    return value * value;
  });
  if (std::isfinite(sum)) return sum;
  // Huge but finite gradients overflow a float, and should be clipped rather than skipped.
  double wide = 0;
  for (int64_t i = 0; i < size; ++i) {
    const double value = load(values + i, 1)[0];
    wide += value * value;
  }
  return wide;
}

struct VectorMath {
  using Real = float;
  using Value = Vec;

  static Vec root(Vec value) { return sqrt(value); }
  static Vec max(Vec a, Vec b) { return kernels::max(a, b); }
  static Vec sign(Vec value) { return value > 0.0F ? splat(1) : value < 0.0F ? splat(-1) : value; }
};

void move_average(float* average, Vec weight, float rate, int64_t count) {
  store(average, moved_average(load(average, count), weight, rate), count);
}

void only_average(const UpdateTarget& target, float rate, int64_t begin, int64_t end) {
  with_float_or_half(target.weight.format, [&]<class Element> {
    for_each_vector(begin, end,
                    [=, weight = target.weight.as<Element>(), average = target.average](
                        int64_t i, int64_t count) {
                      move_average(average + i, load(weight + i, count), rate, count);
                    });
  });
}

/// A run of a target's elements, all in fp32. Absent arrays are null.
struct Run {
  int64_t size = 0;
  float* weight = nullptr;
  const float* gradient = nullptr;
  std::array<float*, rules::kMaxStates> state{};
  float* average = nullptr;
};

template <class Step>
[[gnu::flatten]] void step_run(const Step& given_step, const Run& given_run,
                               const FusedUpdate& given_job) {
  // Stores through the pointers cannot alias copies, which therefore stay in registers.
  const Step step = given_step;
  const Run run = given_run;
  const FusedUpdate job = given_job;
  for_each_vector(0, run.size, [&](int64_t i, int64_t count) {
    Vec weight = load(run.weight + i, count);
    std::array<Vec, rules::kMaxStates> state{};
#pragma GCC unroll 3
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (run.state[s]) state[s] = load(run.state[s] + i, count);
    }
    step(weight, load(run.gradient + i, count) * job.gradient_scale, state.data());
#pragma GCC unroll 3
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (run.state[s]) store(run.state[s] + i, state[s], count);
    }
    store(run.weight + i, weight, count);
    if (run.average) move_average(run.average + i, weight, job.average_rate, count);
  });
}

bool is_narrow(Array array) { return array && array.format != Format::f32; }

struct Fetcher {
  void operator()(int64_t index) const {
    __builtin_prefetch(first.from(index).data, 0, 2);
    __builtin_prefetch(second.from(index).data, 0, 2);
  }

  Array first, second;
};

/// Takes a target that has narrow arrays through the L1 cache, a block at a time.
class Stage {
 public:
  explicit Stage(const UpdateTarget& target) : target_(target) {}

  Run open(int64_t first, int64_t size) {
    first_ = first;
    Run run{size, widened(target_.weight, size, weight_),
            widened(target_.gradient, size, gradient_)};
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!target_.state[s]) continue;
      run.state[s] =
          target_.state_is_packed ? state_[s].data() : widened(target_.state[s], size, state_[s]);
      if (!target_.state_is_packed) continue;
      prefetch(packed_block(s) + 2 * kPackedBytes, 0, 1, kPackedBytes);
      (s == 0 ? unpack_block<true> : unpack_block<false>)(packed_block(s), run.state[s]);
      std::fill(state_[s].begin() + size, state_[s].end(), 0.0F);
    }
    if (target_.average && !is_narrow(target_.weight)) run.average = target_.average + first;
    return run;
  }

  void close(const Run& run, float average_rate) {
    for (int s = 0; s < rules::kMaxStates; ++s) {
      if (!run.state[s]) continue;
      const auto fetch = fetcher(s);
      if (!target_.state_is_packed) {
        narrow(run.state[s], run.size, s + 1, target_.state[s]);
      } else if (s == 0) {
        pack_block<true>(run.state[s], noise(s + 1), packed_block(s), fetch);
      } else {
        pack_block<false>(run.state[s], noise(s + 1), packed_block(s), fetch);
      }
    }
    narrow(run.weight, run.size, 0, target_.weight);
    if (target_.average && !run.average)
      only_average(target_, average_rate, first_, first_ + run.size);
  }

 private:
  using Block = std::array<float, kPackedBlock>;

  template <class Void>
  auto widened(ArrayOf<Void> array, int64_t size, Block& block) const
      -> decltype(array.template as<float>()) {
    if (!is_narrow(array)) return array.template as<float>() + first_;
    with_float_or_half(array.format, [&]<class Half> {
      convert(array.template as<Half>() + first_, size, block.data());
    });
    return block.data();
  }

  void narrow(const float* values, int64_t size, int array, MutableArray to) const {
    if (to.format == Format::bf16)
      store_at_random(values, size, noise(array), to.as<Bf16>() + first_);
    if (to.format == Format::f16)
      store_at_random(values, size, noise(array), to.as<F16>() + first_);
  }

  Noise noise(int array) const {
    return {noise_key(target_.age.steps, target_.number, array), first_};
  }

  uint8_t* packed_block(int state) const {
    return target_.state[state].as<uint8_t>() + first_ / kPackedBlock * kPackedBytes;
  }

  /// Packing is arithmetic alone, and would leave the memory idle.
  Fetcher fetcher(int state) const {
    const int64_t ahead = first_ + 2 * kPackedBlock;
    if (state == 0) return {target_.weight.from(ahead), target_.gradient.from(ahead)};
    const Array other = target_.average ? Array(target_.average) : target_.gradient;
    return {other.from(ahead), other.from(ahead)};
  }

  const UpdateTarget target_;
  int64_t first_ = 0;
  alignas(64) Block weight_;
  Block gradient_;
  std::array<Block, rules::kMaxStates> state_;
};

template <class Step>
void step_part(const Step& step, const UpdateTarget& target, const FusedUpdate& job, int64_t begin,
               int64_t end) {
  const bool staged = target.state_is_packed || is_narrow(target.weight) ||
                      is_narrow(target.gradient) || std::ranges::any_of(target.state, is_narrow);
  const int64_t length = staged ? kPackedBlock : end - begin;
  Stage stage(target);
  for (int64_t first = begin; first < end; first += length) {
    const Run run = stage.open(first, std::min(length, end - first));
    step_run(step, run, job);
    if (staged) stage.close(run, job.average_rate);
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
        return sum_of_squares(values.as<Element>() + begin, end - begin);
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
      if (!target.gradient) return only_average(target, average_rate, begin, end);
      std::visit(
          [&](const auto& rule) {
            step_part(rule.template step<VectorMath>(target.age), target, *this, begin, end);
          },
          target.rule);
    });
  });
}

}  // namespace stoker::kernels
