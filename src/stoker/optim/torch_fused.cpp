#include "stoker/optim/torch_fused.h"

#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "stoker/dispatch/intercept.h"

namespace stoker::optim {
namespace {

using Entry = Averages::Entry;

bool is_dense_fp32_on_gpu(const at::Tensor& tensor) {
  return !tensor.is_cpu() && tensor.scalar_type() == at::kFloat &&
         tensor.layout() == at::kStrided && !tensor.key_set().has(c10::DispatchKey::Python) &&
         tensor.is_non_overlapping_and_dense();
}

/// A rule's settings, for comparing.
kernels::Rule rule_of(const ParamState& param) {
  if (const auto* adam = std::get_if<rules::AdamW>(&param.algorithm)) return *adam;
  return std::get<rules::SGD>(param.algorithm);
}

void average_one(const Entry& entry, double one_minus_decay, const at::Tensor& allowed) {
  at::Tensor average = entry.average;
  at::Tensor moved = entry.weight.to(average.options());
  if (average.is_floating_point() || average.is_complex()) {
    const at::Tensor mixed = allowed.defined() ? average.lerp(moved, one_minus_decay)
                                               : average.lerp_(moved, one_minus_decay);
    moved = at::where(mixed.isfinite(), mixed, moved);
  }
  allowed.defined() ? at::where_out(average, allowed, moved, average) : average.copy_(moved);
}

/// Two launches for all, and a second look at any that came out infinite.
void average_together(const std::vector<at::Tensor>& averages,
                      const std::vector<at::Tensor>& weights, double one_minus_decay) {
  at::_foreach_lerp_(averages, weights, one_minus_decay);
  const at::Tensor are_finite = at::stack(at::_foreach_norm(averages)).isfinite().cpu();
  for (size_t i = 0; i < averages.size(); ++i) {
    if (are_finite.const_data_ptr<bool>()[i]) continue;
    averages[i].copy_(at::where(averages[i].isfinite(), averages[i], weights[i]));
  }
}

}  // namespace

bool TorchFusedStep::takes(const ParamState& param) {
  const at::Tensor& weight = param.parameter;
  if (!is_dense_fp32_on_gpu(weight) || !is_dense_fp32_on_gpu(weight.grad())) return false;
  if (std::holds_alternative<rules::SGD>(param.algorithm))
    return dispatch::has_kernel("aten::_fused_sgd_", weight);
  return std::holds_alternative<rules::AdamW>(param.algorithm) && !param.packs_state() &&
         dispatch::has_kernel("aten::_fused_adamw_", weight);
}

void TorchFusedStep::add(const ParamState& param, const at::Tensor& gradient) {
  const ParamState* other = groups_.empty() ? nullptr : groups_.back().first;
  if (!other || rule_of(*other) != rule_of(param) || other->step_count() != param.step_count() ||
      other->parameter.device() != param.parameter.device()) {
    groups_.push_back({&param});
  }
  // torch wants equal strides even where a dimension's size is 1.
  const auto flat = [](const at::Tensor& tensor) {
    return tensor.as_strided({tensor.numel()}, {1});
  };
  Group& group = groups_.back();
  group.weights.push_back(flat(param.parameter));
  group.gradients.push_back(flat(gradient));
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (param.state[i].defined()) group.state[i].push_back(flat(param.state[i]));
  }
}

void TorchFusedStep::run(double gradient_scale) {
  for (const Group& group : std::exchange(groups_, {})) step(group, gradient_scale);
}

void TorchFusedStep::step(const Group& group, double gradient_scale) {
  const ParamState& first = *group.first;
  const auto on_device = [&](double value) {
    return at::full({}, value, first.parameter.options());
  };
  const auto divisor =
      gradient_scale == 1 ? std::nullopt : std::optional(on_device(1 / gradient_scale));
  if (const auto* sgd = std::get_if<rules::SGD>(&first.algorithm)) {
    return at::_fused_sgd_(group.weights, group.gradients, group.state[0], sgd->weight_decay,
                           sgd->momentum, sgd->lr, sgd->dampening, sgd->nesterov, sgd->maximize,
                           first.is_new && sgd->momentum != 0, divisor);
  }
  const auto& adam = std::get<rules::AdamW>(first.algorithm);
  const std::vector<at::Tensor> steps(group.weights.size(),
                                      on_device(static_cast<double>(first.steps + 1)));
  const auto op =
      adam.decoupled_weight_decay ? &at::_ops::_fused_adamw_::call : &at::_ops::_fused_adam_::call;
  op(group.weights, group.gradients, group.state[0], group.state[1], group.state[2], steps, adam.lr,
     adam.betas[0], adam.betas[1], adam.weight_decay, adam.eps, adam.amsgrad, adam.maximize,
     divisor, std::nullopt);
}

void average_by_torch(std::span<const Entry* const> entries, double one_minus_decay,
                      const at::Tensor& allowed) {
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> weights;
  for (const Entry* entry : entries) {
    const c10::Device device =
        averages.empty() ? entry->average.device() : averages.front().device();
    if (!allowed.defined() && is_dense_fp32_on_gpu(entry->average) &&
        is_dense_fp32_on_gpu(entry->weight) && entry->average.device() == device &&
        entry->weight.device() == device) {
      averages.push_back(entry->average);
      weights.push_back(entry->weight);
    } else {
      average_one(*entry, one_minus_decay, allowed);
    }
  }
  if (!averages.empty()) average_together(averages, weights, one_minus_decay);
}

}  // namespace stoker::optim
