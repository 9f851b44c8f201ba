#include "stoker/ops/logit_rows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/one_hot.h>

#include <span>

#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

bool cross_entropy_agrees(Isa isa) {
  const at::Tensor logits = runtime::sample({5, 37}) * 4;
  const Labels labels{at::arange(0, 35, 7, at::kLong), runtime::sample({37}, 1) + 2, 14, 0.25};
  const at::Tensor upstream = runtime::sample({5}, 2);
  const RowLosses ours = row_losses(isa, logits, labels);
  const at::Tensor gradient = at::empty(logits.sizes(), at::kFloat);
  logit_gradients(isa, logits, labels, ours.normalisers, upstream, gradient);
  return runtime::nearly_equal(
             ours.losses,
             at::cross_entropy_loss(logits, labels.targets, labels.class_weights,
                                    at::Reduction::None, labels.ignore_index, labels.smoothing)) &&
         runtime::nearly_equal(gradient, logit_gradients_by_torch(logits, labels, upstream));
}

constinit const runtime::KernelChoice kCrossEntropyChoice("cross-entropy", &cross_entropy_agrees);

}  // namespace

kernels::LogitRows rows_of(const at::Tensor& logits, const Labels& labels) {
  return {.rows = logits.size(0),
          .classes = logits.size(1),
          .logits = runtime::array_of(logits),
          .targets = labels.targets.const_data_ptr<int64_t>(),
          .class_weights = floats(labels.class_weights),
          .ignore_index = labels.ignore_index,
          .smoothing = static_cast<float>(labels.smoothing)};
}

std::optional<double> Labels::total_weight(int64_t classes) const {
  const float* weights = floats(class_weights);
  double total = 0;
  for (const int64_t target : std::span(targets.const_data_ptr<int64_t>(), targets.numel())) {
    if (target == ignore_index) continue;
    if (target < 0 || target >= classes) return std::nullopt;
    total += weights ? weights[target] : 1;
  }
  return total;
}

RowLosses row_losses(Isa isa, const at::Tensor& logits, const Labels& labels) {
  RowLosses result{at::empty({logits.size(0)}, at::kFloat),
                   at::empty({logits.size(0), 2}, at::kFloat)};
  auto* normalisers = static_cast<kernels::RowNormaliser*>(result.normalisers.mutable_data_ptr());
  kernels::run(isa, kernels::CrossEntropy{rows_of(logits, labels), mutable_floats(result.losses),
                                          normalisers});
  return result;
}

void logit_gradients(Isa isa, const at::Tensor& logits, const Labels& labels,
                     const at::Tensor& normalisers, const at::Tensor& loss_gradients,
                     const at::Tensor& result) {
  // First, as it may move copy-on-write logits.
  const kernels::MutableArray output = runtime::mutable_array_of(result);
  kernels::run(isa, kernels::CrossEntropyBackward{
                        rows_of(logits, labels),
                        static_cast<const kernels::RowNormaliser*>(normalisers.const_data_ptr()),
                        floats(loss_gradients), output});
}

at::Tensor logit_gradients_by_torch(const at::Tensor& logits, const Labels& labels,
                                    const at::Tensor& loss_gradients) {
  const int64_t classes = logits.size(1);
  const at::Tensor ignored = labels.targets == labels.ignore_index;
  at::Tensor shares =
      at::one_hot(labels.targets.masked_fill(ignored, 0), classes).to(logits.scalar_type()) *
          (1 - labels.smoothing) +
      labels.smoothing / static_cast<double>(classes);
  if (labels.class_weights.defined()) shares = shares * labels.class_weights;
  return loss_gradients.masked_fill(ignored, 0).unsqueeze(1) *
         (logits.softmax(1) * shares.sum(1, /*keepdim=*/true) - shares);
}

std::optional<Isa> cross_entropy_isa() { return kCrossEntropyChoice.get(); }

}  // namespace stoker::ops
