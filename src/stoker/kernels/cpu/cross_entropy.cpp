#include "stoker/kernels/cross_entropy.h"

#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

Vec class_weights_at(const LogitRows& input, int64_t index, int64_t count) {
  return input.class_weights ? load(input.class_weights + index, count) : splat(1);
}

template <class Element>
void forward(const LogitRows& input, float* losses, RowNormaliser* normalisers) {
  for_each_row(input.rows, input.classes, [&](int64_t row) {
    const Element* logits = input.logits.as<Element>() + row * input.classes;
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
    losses[row] = input.target_share(target) * (log_sum - (load(logits + target, 1)[0] - top));
    if (input.smoothing == 0) return;
    losses[row] +=
        input.smoothing_share() * sum_over(input.classes, [&](int64_t i, int64_t count) {
          return class_weights_at(input, i, count) * (log_sum - (load(logits + i, count) - top));
        });
  });
}

template <class Element>
void backward(const LogitRows& input, const RowNormaliser* normalisers, const float* loss_gradients,
              Element* logit_gradients) {
  const float total_weight = sum_over(
      input.classes, [&](int64_t i, int64_t count) { return class_weights_at(input, i, count); });
  for_each_row(input.rows, input.classes, [&](int64_t row) {
    const int64_t target = input.targets[row];
    const bool ignored = target == input.ignore_index;
    const RowGradient gradient(input, target, loss_gradients[row], total_weight);

    const Element* logits = input.logits.as<Element>() + row * input.classes;
    Element* gradients = logit_gradients + row * input.classes;
    const RowNormaliser normaliser = normalisers[row];
    const auto log_p = [=](int64_t i, int64_t count) {
      return normaliser.log_p(load(logits + i, count));
    };
    // Read first, as the gradients may overwrite the logits.
    const float target_log_p = ignored ? 0 : log_p(target, 1)[0];
    for_each_vector(0, input.classes, [=, job = input](int64_t i, int64_t count) {
      store(gradients + i, gradient.of_other(exp(log_p(i, count)), class_weights_at(job, i, count)),
            count);
    });
    if (ignored) return;
    store(gradients + target, splat(gradient.of_target(target_log_p, input.weight_of(target))), 1);
  });
}

}  // namespace

template <>
void CrossEntropy::run<kIsa>() const {
  with_float_or_half(input.logits.format,
                     [this]<class Element> { forward<Element>(input, losses, normalisers); });
}

template <>
void CrossEntropyBackward::run<kIsa>() const {
  with_float_or_half(input.logits.format, [this]<class Element> {
    backward(input, normalisers, loss_gradients, logit_gradients.as<Element>());
  });
}

}  // namespace stoker::kernels
