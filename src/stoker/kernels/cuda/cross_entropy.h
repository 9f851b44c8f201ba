#pragma once

// Cross-entropy, with a block of threads for each row. The host cannot check the targets without
// waiting, so a row whose target is out of range is ignored, and counts as NaN.

#include <cmath>

#include "stoker/kernels/cross_entropy.h"
#include "stoker/kernels/cuda/quads.h"
#include "stoker/kernels/cuda/thread_block.h"

namespace stoker::kernels::cuda {

inline constexpr int kRowThreads = 512;

/// Combines `term(class, logit)` over a row, starting from `none`.
template <class ThreadBlock, class Element, class Combine, class Term>
STOKER_HOST_DEVICE float reduce_row(const ThreadBlock& block, const Element* logits,
                                    int64_t classes, float none, Combine combine,
                                    const Term& term) {
  return block.reduce(combine, [&](int thread) {
    float own = none;
    for_each_quad<kRowThreads>(logits, classes, thread, [&](int64_t i, int count) {
      const Quad quad = load(logits + i, count);
      for (int lane = 0; lane < kQuad; ++lane) {
        if (lane < count) own = combine(term(i + lane, quad[lane]), own);
      }
    });
    return own;
  });
}

STOKER_HOST_DEVICE int64_t target_of(const LogitRows& input, int64_t row) {
  const int64_t target = input.targets[row];
  return target >= 0 && target < input.classes ? target : input.ignore_index;
}

struct CrossEntropy {
  static constexpr int kThreads = kRowThreads;

  int64_t blocks() const { return input.rows; }

  template <class ThreadBlock>
  STOKER_HOST_DEVICE void run(const ThreadBlock& block, int64_t row) const {
    with_elements(input.logits.from(row * input.classes), [&](const auto* logits) {
      const auto sum = [&](const auto& term) {
        return reduce_row(block, logits, input.classes, 0, Sum{}, term);
      };
      const float top = reduce_row(block, logits, input.classes, -INFINITY, Max{},
                                   [](int64_t /*c*/, float logit) { return logit; });
      const RowNormaliser normaliser{
          top, std::log(sum([=](int64_t /*c*/, float logit) { return std::exp(logit - top); }))};

      const int64_t target = target_of(input, row);
      float loss = 0;
      float count = input.targets[row] == target ? 0 : NAN;
      if (target != input.ignore_index) {
        count = input.weight_of(target);
        loss = -input.target_share(target) * normaliser.log_p(static_cast<float>(logits[target]));
      }
      if (target != input.ignore_index && input.smoothing != 0) {
        loss -= input.smoothing_share() * sum([&](int64_t c, float logit) {
                  return input.weight_of(c) * normaliser.log_p(logit);
                });
      }
      block.for_each_thread([&](int thread) {
        if (thread != 0) return;
        losses[row] = loss;
        counts[row] = count;
        normalisers[row] = normaliser;
      });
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
    const float total_weight = input.class_weights && input.smoothing != 0
                                   ? reduce_row(block, input.class_weights, input.classes, 0, Sum{},
                                                [](int64_t /*c*/, float weight) { return weight; })
                                   : static_cast<float>(input.classes);
    const int64_t target = target_of(input, row);
    const RowGradient gradient(input, target, loss_gradients[row], total_weight);
    const RowNormaliser normaliser = normalisers[row];
    with_elements(logit_gradients.from(row * input.classes), [&]<class Element>(Element* results) {
      const Element* logits = input.logits.as<Element>() + row * input.classes;
      block.for_each_thread([&](int thread) {
        for_each_quad<kThreads>(logits, input.classes, thread, [&](int64_t i, int count) {
          Quad quad = load(logits + i, count);
          for (int lane = 0; lane < kQuad; ++lane) {
            const float log_p = normaliser.log_p(quad[lane]);
            const float weight = lane < count ? input.weight_of(i + lane) : 0;
            quad[lane] = i + lane == target ? gradient.of_target(log_p, weight)
                                            : gradient.of_other(std::exp(log_p), weight);
          }
          store(results + i, quad, count);
        });
      });
    });
  }

  LogitRows input;
  const RowNormaliser* normalisers = nullptr;
  const float* loss_gradients = nullptr;  ///< One per row.
  MutableArray logit_gradients;           ///< May be the logits themselves.
};

}  // namespace stoker::kernels::cuda
