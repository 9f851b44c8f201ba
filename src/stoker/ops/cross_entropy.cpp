// Cross-entropy that makes no tensor the size of the logits, where torch makes three.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>

#include "stoker/dispatch/graph.h"
#include "stoker/ops/backward.h"
#include "stoker/ops/logit_rows.h"
#include "stoker/ops/route.h"

namespace stoker::ops {
namespace {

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
  const std::optional<Isa> isa = cross_entropy_isa();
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
}  // namespace stoker::ops
