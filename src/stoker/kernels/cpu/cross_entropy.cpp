#include "stoker/kernels/cross_entropy.h"

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

Vec class_weights_at(const LogitRows& input, int64_t index, int64_t count) {
  return input.class_weights ? load(input.class_weights + index, count) : splat(1);
}

float target_share(const LogitRows& input, int64_t target) {
  return (1 - input.smoothing) * (input.class_weights ? input.class_weights[target] : 1);
}

float smoothing_share(const LogitRows& input) {
  return input.smoothing / static_cast<float>(input.classes);
}

}  // namespace

template <>
void CrossEntropy::run<kIsa>() const {
  for_each_row(input.rows, input.classes, [&](int64_t row) {
    const float* logits = input.logits + row * input.classes;
    const float top = largest(logits, input.classes);
    const float log_sum = std::log(sum_over(input.classes, [&](int64_t i, int64_t count) {
      // Has the next row on its way while this one, now in cache, keeps the arithmetic busy.
      __builtin_prefetch(logits + input.classes + i, 0, 2);
      return exp(load(logits + i, count) - top);
    }));
    normalisers[row] = {top, log_sum};

    const int64_t target = input.targets[row];
    losses[row] = 0;
    if (target == input.ignore_index) return;
    losses[row] = target_share(input, target) * (log_sum - (logits[target] - top));
    if (input.smoothing == 0) return;
    losses[row] +=
        smoothing_share(input) * sum_over(input.classes, [&](int64_t i, int64_t count) {
          return class_weights_at(input, i, count) * (log_sum - (load(logits + i, count) - top));
        });
  });
}

template <>
void CrossEntropyBackward::run<kIsa>() const {
  const float total_weight = sum_over(
      input.classes, [&](int64_t i, int64_t count) { return class_weights_at(input, i, count); });
  for_each_row(input.rows, input.classes, [&](int64_t row) {
    const int64_t target = input.targets[row];
    const bool ignored = target == input.ignore_index;
    const float on_target = ignored ? 0 : loss_gradients[row] * target_share(input, target);
    const float on_each = ignored ? 0 : loss_gradients[row] * smoothing_share(input);
    const float on_all = on_target + on_each * total_weight;

    const float* logits = input.logits + row * input.classes;
    float* gradients = logit_gradients + row * input.classes;
    const RowNormaliser normaliser = normalisers[row];
    for_each_vector(0, input.classes, [&, job = input](int64_t i, int64_t count) {
      const Vec p = exp(load(logits + i, count) - normaliser.largest - normaliser.log_sum);
      store(gradients + i, on_all * p - on_each * class_weights_at(job, i, count), count);
    });
    if (!ignored) gradients[target] -= on_target;
  });
}

}  // namespace stoker::kernels
