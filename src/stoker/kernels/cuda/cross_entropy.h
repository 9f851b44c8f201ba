#pragma once

// Cross-entropy, with a block of threads for each row. The host cannot check the targets without
// waiting, so a row whose target is out of range is ignored, and counts as NaN.

#include <cfloat>
#include <cmath>

#include "stoker/kernels/cross_entropy.h"
#include "stoker/kernels/cuda/quads.h"
#include "stoker/kernels/cuda/thread_block.h"

namespace stoker::kernels::cuda {

inline constexpr int kRowThreads = 512;

/// For an exponent of 0 or less. The GPU's own instruction errs only where the result is tiny.
STOKER_HOST_DEVICE float quick_exp(float exponent) {
#ifdef __CUDA_ARCH__
  return __expf(exponent);
#else
  return std::exp(exponent);
#endif
}

/// The sum of `term(class, value)` over a row.
template <class ThreadBlock, class Element, class Term>
STOKER_HOST_DEVICE float sum_of_row(const ThreadBlock& block, const Element* values,
                                    int64_t classes, const Term& term) {
  return block.reduce(Sum{}, [&](int thread) {
    float own = 0;
    for_each_quad<kRowThreads>(values, classes, thread, [&](int64_t i, int count, Quad quad) {
      for (int lane = 0; lane < kQuad; ++lane) {
        if (lane < count) own += term(i + lane, quad[lane]);
      }
    });
    return own;
  });
}

/// From one pass over the row: a thread rescales its sum whenever its largest logit rises.
template <class ThreadBlock, class Element>
STOKER_HOST_DEVICE RowNormaliser normaliser_of(const ThreadBlock& block, const Element* logits,
                                               int64_t classes) {
  struct Partial {
    float largest, sum;
  };
  typename ThreadBlock::template PerThread<Partial> partials;
  const float top = block.reduce(Max{}, [&](int thread) {
    Partial own{-FLT_MAX, 0};
    for_each_quad<kRowThreads>(logits, classes, thread, [&](int64_t /*i*/, int count, Quad quad) {
      float largest = own.largest;
      for (int lane = 0; lane < kQuad; ++lane) {
        if (lane >= count) quad[lane] = -INFINITY;
        largest = std::fmax(largest, quad[lane]);
      }
      if (largest > own.largest) own = {largest, own.sum * quick_exp(own.largest - largest)};
      for (const float logit : quad.lanes) own.sum += quick_exp(logit - largest);
    });
    partials[thread] = own;
    return own.largest;
  });
  return {top, std::log(block.reduce(Sum{}, [&](int thread) {
            return partials[thread].sum * quick_exp(partials[thread].largest - top);
          }))};
}

STOKER_HOST_DEVICE int64_t target_of(const LogitRows& input, int64_t row) {
  const int64_t target = input.targets[row];
  return target >= 0 && target < input.classes ? target : input.ignore_index;
}

struct RowLoss {
  float loss;
  RowNormaliser normaliser;
};

/// When it returns, no thread has any of the logits still to read.
template <class ThreadBlock, class Element>
STOKER_HOST_DEVICE RowLoss loss_of_row(const ThreadBlock& block, const LogitRows& input,
                                       const Element* logits, int64_t target) {
  const bool counts = target != input.ignore_index;
  const float of_target = counts ? static_cast<float>(logits[target]) : 0;
  const RowNormaliser normaliser = normaliser_of(block, logits, input.classes);
  if (!counts) return {0, normaliser};
  float loss = -input.target_share(target) * normaliser.log_p(of_target);
  if (input.smoothing != 0) {
    loss -= input.smoothing_share() *
            sum_of_row(block, logits, input.classes, [&](int64_t c, float logit) {
              return input.weight_of(c) * normaliser.log_p(logit);
            });
  }
  return {loss, normaliser};
}

/// `results` may be the logits themselves.
template <class ThreadBlock, class Element>
STOKER_HOST_DEVICE void write_gradient_of_row(const ThreadBlock& block, const LogitRows& input,
                                              const Element* logits, int64_t target,
                                              RowNormaliser normaliser, float loss_gradient,
                                              Element* results) {
  const bool weighs_each = input.class_weights && input.smoothing != 0;
  const float total_weight = weighs_each
                                 ? sum_of_row(block, input.class_weights, input.classes,
                                              [](int64_t /*c*/, float weight) { return weight; })
                                 : static_cast<float>(input.classes);
  const RowGradient gradient(input, target, loss_gradient, total_weight);
  block.for_each_thread([&](int thread) {
    for_each_quad<kRowThreads>(logits, input.classes, thread, [&](int64_t i, int count, Quad quad) {
      const Quad weights = weighs_each ? load(input.class_weights + i, count) : Quad{1, 1, 1, 1};
      Quad slopes;
      for (int lane = 0; lane < kQuad; ++lane)
        slopes[lane] = gradient.of_other(quick_exp(normaliser.log_p(quad[lane])), weights[lane]);
      store(results + i, slopes, count);
      if (target < i || target >= i + count) return;
      float logit = quad[0];
      for (int lane = 1; lane < kQuad; ++lane) logit = i + lane == target ? quad[lane] : logit;
      results[target] = gradient.of_target(normaliser.log_p(logit), input.weight_of(target));
    });
  });
}

struct CrossEntropy {
  static constexpr int kThreads = kRowThreads;

  int64_t blocks() const { return input.rows; }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t row) const {
    const int64_t target = target_of(input, row);
    const RowLoss found = with_elements(
        input.logits.from(row * input.classes),
        [&](const auto* logits) { return loss_of_row(block, input, logits, target); });
    block.for_each_thread([&](int thread) {
      if (thread != 0) return;
      losses[row] = found.loss;
      normalisers[row] = found.normaliser;
      counts[row] = input.targets[row] != target   ? NAN
                    : target == input.ignore_index ? 0
                                                   : input.weight_of(target);
    });
  }

  LogitRows input;
  float* losses = nullptr;
  float* counts = nullptr;  ///< Each row's part of what a mean is divided by.
  RowNormaliser* normalisers = nullptr;
};

struct CrossEntropyBackward {
  static constexpr int kThreads = kRowThreads;

  int64_t blocks() const { return input.rows; }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t row) const {
    with_elements(logit_gradients.from(row * input.classes), [&]<class Element>(Element* results) {
      write_gradient_of_row(block, input, input.logits.as<Element>() + row * input.classes,
                            target_of(input, row), normalisers[row], loss_gradients[row], results);
    });
  }

  LogitRows input;
  const RowNormaliser* normalisers = nullptr;
  const float* loss_gradients = nullptr;  ///< One per row.
  MutableArray logit_gradients;           ///< May be the logits themselves.
};

/// Both in one launch, so that the second finds its row in the cache.
struct CrossEntropyInPlace {
  static constexpr int kThreads = kRowThreads;

  int64_t blocks() const { return input.rows; }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t row) const {
    const int64_t target = target_of(input, row);
    with_elements(logits.from(row * row_stride), [&](auto* values) {
      const RowLoss found = loss_of_row(block, input, values, target);
      block.for_each_thread([&](int thread) {
        if (thread == 0) losses[row] = found.loss;
      });
      if (!loss_gradients) return;
      write_gradient_of_row(block, input, values, target, found.normaliser, loss_gradients[row],
                            values);
    });
  }

  LogitRows input;  ///< But for its logits.
  MutableArray logits;
  int64_t row_stride = 0;
  float* losses = nullptr;
  const float* loss_gradients = nullptr;  ///< One per row. Null leaves the logits as they are.
};

}  // namespace stoker::kernels::cuda
