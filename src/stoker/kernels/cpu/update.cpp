#include "stoker/kernels/update.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

constexpr int64_t kChunk = 4 * kElementsPerTask;

/// Tensors laid end to end and cut into equal chunks, so that tasks are alike whatever the sizes.
class Chunks {
 public:
  template <class Tensors, class SizeOf>
  Chunks(const Tensors& tensors, const SizeOf& size_of) {
    starts_.reserve(tensors.size() + 1);
    starts_.push_back(0);
    for (const auto& tensor : tensors) {
      starts_.push_back(starts_.back() + round_up<int64_t>(size_of(tensor), kLanes));
      sizes_.push_back(size_of(tensor));
    }
  }

  int64_t count() const { return divide_up(starts_.back(), kChunk); }

  /// Calls `work(tensor, begin, end)` for each part of a tensor that lies in the chunk.
  template <class Work>
  void for_each_part(int64_t chunk, const Work& work) const {
    const int64_t first = chunk * kChunk;
    size_t tensor = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1;
    for (; tensor < sizes_.size() && starts_[tensor] < first + kChunk; ++tensor) {
      work(tensor, std::max<int64_t>(first - starts_[tensor], 0),
           std::min(sizes_[tensor], first + kChunk - starts_[tensor]));
    }
  }

 private:
  std::vector<int64_t> starts_;
  std::vector<int64_t> sizes_;
};

double sum_of_squares(std::span<const float> values) {
  const float sum = sum_over(std::ssize(values), [&](int64_t i, int64_t count) {
    const Vec value = load(values.data() + i, count);
    return value * value;
  });
  if (std::isfinite(sum)) return sum;
  // Huge but finite gradients overflow a float, and should be clipped rather than skipped.
  double wide = 0;
  for (const double value : values) wide += value * value;
  return wide;
}

struct VectorMath {
  static Vec root(Vec value) { return sqrt(value); }
};

// Arguments are copies, so that stores through the pointers cannot alias them.
template <class AnyRule>
void update_part(const AnyRule rule, const UpdateTarget target, const FusedUpdate job,
                 int64_t begin, int64_t end) {
  for_each_vector(begin, end, [&](int64_t i, int64_t count) {
    Vec weight = load(target.weight + i, count);
    if constexpr (!std::is_same_v<AnyRule, NoRule>) {
      std::array<Vec, AnyRule::kStates> state;
      for (int s = 0; s < AnyRule::kStates; ++s) state[s] = load(target.state[s] + i, count);
      const Vec gradient = load(target.gradient + i, count) * job.gradient_scale;
      rule.template apply<VectorMath>(weight, gradient, state);
      for (int s = 0; s < AnyRule::kStates; ++s) store(target.state[s] + i, state[s], count);
      store(target.weight + i, weight, count);
    }
    if (target.average) {
      const Vec average = load(target.average + i, count);
      store(target.average + i, average + job.average_rate * (weight - average), count);
    }
  });
}

}  // namespace

template <>
void SumOfSquares::run<kIsa>() const {
  const Chunks chunks(tensors, [](std::span<const float> tensor) { return std::ssize(tensor); });
  std::vector<double> sums(chunks.count());
  for_each_task(chunks.count(), [&](int64_t chunk) {
    chunks.for_each_part(chunk, [&](size_t tensor, int64_t begin, int64_t end) {
      sums[chunk] += sum_of_squares(tensors[tensor].subspan(begin, end - begin));
    });
  });
  *result = std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <>
void FusedUpdate::run<kIsa>() const {
  const Chunks chunks(targets, [](const UpdateTarget& target) { return target.size; });
  for_each_task(chunks.count(), [&](int64_t chunk) {
    chunks.for_each_part(chunk, [&](size_t index, int64_t begin, int64_t end) {
      const UpdateTarget& target = targets[index];
      std::visit([&](const auto& rule) { update_part(rule, target, *this, begin, end); },
                 target.rule);
    });
  });
}

}  // namespace stoker::kernels
