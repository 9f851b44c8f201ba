#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>

#include "stoker/core/options.h"
#include "stoker/core/tensors.h"
#include "stoker/dispatch/autocast.h"
#include "stoker/dispatch/modes.h"
#include "stoker/kernels.h"
#include "stoker/ops/head_loss.h"
#include "stoker/runtime/work_counts.h"

namespace stoker {
namespace {

/// As autocast would make it.
at::ScalarType type_of_operand(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat && !is_half(tensor)) return tensor.scalar_type();
  return dispatch::autocast_type(tensor.device().type()).value_or(tensor.scalar_type());
}

at::Reduction::Reduction reduction_in(const CrossEntropyOptions& options) {
  if (options.reduction == "none") return at::Reduction::None;
  return options.reduction == "mean" ? at::Reduction::Mean : at::Reduction::Sum;
}

void check_arguments(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                     const at::Tensor& bias, const CrossEntropyOptions& options) {
  TORCH_CHECK_VALUE(ops::is_valid_smoothing(options.label_smoothing),
                    "label_smoothing must be from 0 to 1, but got ", options.label_smoothing);
  TORCH_CHECK_VALUE(input.dim() >= 1 && weight.dim() == 2 && weight.numel() > 0 &&
                        weight.size(1) == input.size(-1),
                    "the weight must be classes x features for an input of shape ", input.sizes(),
                    ", but has shape ", weight.sizes());
  TORCH_CHECK_VALUE(!bias.defined() || bias.sizes() == weight.sizes().slice(0, 1),
                    "the bias must have one value for each of ", weight.size(0),
                    " classes, but has shape ", bias.sizes());
  TORCH_CHECK_VALUE(target.sizes() == input.sizes().slice(0, input.dim() - 1),
                    "the target must have one class for each row of an input of shape ",
                    input.sizes(), ", but has shape ", target.sizes());
  TORCH_CHECK_TYPE(target.scalar_type() == at::kLong, "the target must hold int64 classes, but is ",
                   target.scalar_type());
  TORCH_CHECK_TYPE(input.is_floating_point() && type_of_operand(input) == type_of_operand(weight),
                   "the input and the weight must have one floating-point type, but are ",
                   input.scalar_type(), " and ", weight.scalar_type());
}

/// A trace would keep the chunks and the ignored rows of its example, and miss the kernels.
at::Tensor of_whole_logits(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& target, const at::Tensor& bias,
                           const CrossEntropyOptions& options) {
  const at::Tensor logits = widened(at::linear(input, weight, bias)).unsqueeze(0).flatten(0, -2);
  const at::Reduction::Reduction reduction = reduction_in(options);
  const at::Tensor loss = at::cross_entropy_loss(logits, target.flatten(), {}, reduction,
                                                 options.ignore_index, options.label_smoothing);
  return reduction == at::Reduction::None ? loss.view_as(target) : loss;
}

at::Tensor of_whole_weight(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& target, const at::Tensor& bias,
                           const CrossEntropyOptions& options) {
  one_of({"mean", "sum", "none"}).check("reduction", options.reduction);
  if (dispatch::is_traced()) return of_whole_logits(input, weight, target, bias, options);
  check_arguments(input, weight, target, bias, options);
  const int64_t classes = weight.size(0);
  const at::Tensor targets = target.reshape({-1});
  if (targets.is_cpu()) {
    const at::Tensor wrong = targets.masked_select((targets != options.ignore_index) &
                                                   ((targets < 0) | (targets >= classes)));
    TORCH_CHECK_INDEX(wrong.numel() == 0, "target ", wrong[0].item<int64_t>(),
                      " is out of range for ", classes, " classes");
  }
  if (targets.numel() == 0) return of_whole_logits(input, weight, target, bias, options);

  const at::Tensor rows = input.reshape({-1, input.size(-1)});
  const at::Tensor rounded =
      type_of_operand(rows) == rows.scalar_type() ? rows : rows.detach().to(type_of_operand(rows));
  const at::Tensor logits = ops::with_linear_history(
      rounded.new_empty_strided({rows.size(0), classes}, {0, 0}), rows, rounded, weight, bias);
  const at::Tensor loss = ops::head_loss(
      logits, {rounded, weight, bias}, at::arange(rows.size(0), targets.options()),
      {targets, {}, options.ignore_index, options.label_smoothing}, {reduction_in(options)});
  runtime::count_work(runtime::Work::unstored_logits, static_cast<double>(logits.nbytes()));
  return loss.dim() > 0 ? loss.view(target.sizes()) : loss;
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target, const at::Tensor& bias,
                                const CrossEntropyOptions& options) {
  // It takes an op to get the whole of a weight that is split over ranks.
  return of_whole_weight(input, weight.alias(), target, bias.defined() ? bias.alias() : bias,
                         options);
}

}  // namespace stoker
