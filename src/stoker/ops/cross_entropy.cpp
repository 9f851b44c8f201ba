// Cross-entropy that makes no tensor the size of the logits, where torch makes three.

#include "stoker/ops/cross_entropy.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/one_hot.h>

#include <span>

#include "stoker/dispatch/graph.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/route.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/kernel_choice.h"

namespace stoker::ops {
namespace {

struct RowLosses {
  at::Tensor losses;
  at::Tensor normalisers;
};

/// The loss of each row of contiguous `logits`.
RowLosses row_losses(Isa isa, const at::Tensor& logits, const Labels& labels) {
  RowLosses result{at::empty({logits.size(0)}, at::kFloat),
                   at::empty({logits.size(0), 2}, at::kFloat)};
  auto* normalisers = static_cast<kernels::RowNormaliser*>(result.normalisers.mutable_data_ptr());
  kernels::run(isa, kernels::CrossEntropy{logit_rows(logits, labels), mutable_floats(result.losses),
                                          normalisers});
  return result;
}

/// Writes the gradient of the logits into `result`, which may be `logits` itself.
void logit_gradients(Isa isa, const at::Tensor& logits, const Labels& labels,
                     const at::Tensor& normalisers, const at::Tensor& loss_gradients,
                     const at::Tensor& result) {
  // First, as it may move copy-on-write logits.
  const kernels::MutableArray output = runtime::mutable_array_of(result);
  kernels::run(isa, kernels::CrossEntropyBackward{
                        logit_rows(logits, labels),
                        static_cast<const kernels::RowNormaliser*>(normalisers.const_data_ptr()),
                        floats(loss_gradients), output});
}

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

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  struct Info {
    Isa isa;
    int64_t ignore_index;
    double smoothing;
    double divisor;
    c10::weak_intrusive_ptr<c10::StorageImpl> users_logits;
  };

  /// The rows' losses are summed and divided by `divisor`, if there is one.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const Labels& labels, std::optional<double> divisor, Isa isa) {
    const RowLosses rows = row_losses(isa, logits, labels);
    if (logits.requires_grad()) {
      context->save_for_backward(
          {snapshot(logits), labels.targets, labels.class_weights, rows.normalisers});
      SavedInfo<Info>::write(context, {isa, labels.ignore_index, labels.smoothing,
                                       divisor.value_or(1), logits.storage().getWeakStorageImpl()});
    }
    return divisor ? rows.losses.sum().div_(*divisor) : rows.losses;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Info& info = SavedInfo<Info>::read(context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const Labels labels{saved[1], saved[2], info.ignore_index, info.smoothing};
    const at::Tensor per_row = (gradients[0] / info.divisor).expand({logits.size(0)});
    if (needs_torch_ops(gradients[0])) {
      return {logit_gradients_by_torch(widened(as_input(logits, 0)), labels, per_row), {}, {}, {}};
    }

    // The gradient takes the logits' place if nothing else will read them.
    const bool is_last_use = info.users_logits.expired() && logits.storage().use_count() == 1 &&
                             !dispatch::backward_keeps_graph();
    const at::Tensor values = logits.contiguous();
    const at::Tensor result = is_last_use ? values : new_like(values);
    logit_gradients(info.isa, values, labels, saved[3].contiguous(), per_row.contiguous(), result);
    return {result, {}, {}, {}};
  }
};

/// The loss is fp32, whatever the logits are.
Routed<at::Tensor> in_fp32(const at::Tensor& logits, const at::Tensor& targets,
                           const Optional& class_weights, int64_t reduction,
                           const c10::SymInt& ignore_index, double smoothing) {
  if (!is_plain_float_or_half(logits) || !is_plain_cpu(targets)) return kUnusualTensor;
  if (targets.scalar_type() != at::kLong) return Declined{"the targets are not class indices"};
  if (logits.dim() != 2 || logits.numel() == 0 || targets.dim() != 1 ||
      targets.size(0) != logits.size(0)) {
    return kUnusualShape;
  }
  const Labels labels{targets.contiguous(), or_undefined(class_weights), ignore_index.expect_int(),
                      smoothing};
  const at::Tensor& weights = labels.class_weights;
  if (!is_absent_or_vector(weights, logits.size(1)) ||
      (weights.defined() && (weights.dim() != 1 || weights.requires_grad()))) {
    return Declined{"unusual class weights"};
  }
  const std::optional<double> total_weight = labels.total_weight(logits.size(1));
  if (!total_weight || !is_valid_smoothing(smoothing)) return Declined{"a value out of range"};
  if (*total_weight == 0) return Declined{"no target has any weight"};
  const std::optional<Isa> isa = kCrossEntropyChoice.get();
  if (!isa) return kNoKernel;

  std::optional<double> divisor;
  if (reduction != at::Reduction::None)
    divisor = reduction == at::Reduction::Mean ? *total_weight : 1;
  return CrossEntropy::apply(logits.contiguous(), labels, divisor, *isa);
}

Routed<at::Tensor> cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                 const Optional& class_weights, int64_t reduction,
                                 const c10::SymInt& ignore_index, double smoothing) {
  if (!plain_and_alike(logits, or_undefined(class_weights))) return kUnusualTensor;
  Routed<at::Tensor> routed =
      in_fp32(logits, targets, class_weights, reduction, ignore_index, smoothing);
  if (auto* loss = std::get_if<at::Tensor>(&routed)) *loss = loss->to(logits.scalar_type());
  return routed;
}

/// Autocast would make an fp32 copy of the logits.
constexpr auto kUnderAutocast = [](at::ScalarType /*type*/, const auto&... arguments) {
  Routed<at::Tensor> routed = in_fp32(arguments...);
  return std::holds_alternative<Declined>(routed) ? kNothingToDo : routed;  // Counted further on.
};

const FrontRoute<at::_ops::cross_entropy_loss, BeforeAutocast, kUnderAutocast>
    kAutocastCrossEntropy;
const Route<at::_ops::cross_entropy_loss, &cross_entropy,
            &at::compositeimplicitautograd::cross_entropy_loss_symint>
    kCrossEntropy;

}  // namespace

kernels::LogitRows logit_rows(const at::Tensor& logits, const Labels& labels) {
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

}  // namespace stoker::ops
