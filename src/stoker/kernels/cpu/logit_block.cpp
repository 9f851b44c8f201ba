#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/softmax.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

template <class Element>
struct RowSegment {
  Vec class_weights_at(int64_t i, int64_t count) const {
    return class_weights ? load(class_weights + i, count) : splat(1);
  }
  bool has_target() const { return target >= 0 && target < size; }

  Element* logits;
  const float* class_weights;
  int64_t size;
  int64_t target;
};

/// Calls `work(row, task, segment)`.
void for_each_row_segment(const LogitBlock& block, const auto& work) {
  const int64_t size = round_up(divide_up(block.width, block.segments), 16);
  with_float_or_half(block.logits.format, [&]<class Element> {
    for_each_task(block.rows * block.segments, [&](int64_t task) {
      const int64_t row = task / block.segments;
      const int64_t begin = task % block.segments * size;
      if (begin >= block.width) return;
      const int64_t first = block.first + begin;
      work(row, task,
           RowSegment<Element>{block.logits.as<Element>() + row * block.width + begin,
                               block.class_weights ? block.class_weights + first : nullptr,
                               std::min(size, block.width - begin), block.targets[row] - first});
    });
  });
}

}  // namespace

template <>
void FoldLogits::run<kIsa>() const {
  for_each_row_segment(block, [this](int64_t /*row*/, int64_t task, const auto& segment) {
    LogitTotals& total = totals[task];
    const float top = std::max(total.largest, largest(segment.logits, segment.size));
    total.exp_sum = total.exp_sum * std::exp(total.largest - top) +
                    sum_over(segment.size, [&](int64_t i, int64_t count) {
                      return exp(load(segment.logits + i, count) - top);
                    });
    total.largest = top;
    if (segment.has_target()) total.target = load(segment.logits + segment.target, 1)[0];
    if (!weighs) return;
    total.weighted += sum_over(segment.size, [&](int64_t i, int64_t count) {
      return segment.class_weights_at(i, count) * load(segment.logits + i, count);
    });
  });
}

template <>
void LogitSlopes::run<kIsa>() const {
  for_each_row_segment(block, [this](int64_t row, int64_t /*task*/, const auto& segment) {
    const RowSlope slope = slopes[row];
    for_each_vector(0, segment.size, [=](int64_t i, int64_t count) {
      const Vec exps = exp(load(segment.logits + i, count) - slope.largest);
      store(segment.logits + i,
            slope.scale * exps - slope.on_each * segment.class_weights_at(i, count), count);
    });
    if (segment.has_target()) store(segment.logits + segment.target, splat(slope.of_target), 1);
  });
}

}  // namespace stoker::kernels
