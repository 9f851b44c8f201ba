#include "stoker/optim/torch_update.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include "stoker/dispatch/intercept.h"
#include "stoker/kernels/low_precision_state.h"
#include "stoker/optim/low_precision_state.h"

namespace stoker::optim {
namespace {

struct TensorMath {
  using Real = double;
  using Value = at::Tensor;

  static Value root(const Value& value) { return value.sqrt(); }
  static Value max(const Value& a, const Value& b) { return at::maximum(a, b); }
  static Value sign(const Value& value) { return value.sign(); }
};

/// As in torch, the two parts of a complex number are stepped apart.
at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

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

void step_by_torch(const ParamState& param, const kernels::Rule& rule, const at::Tensor& gradient,
                   double gradient_scale, int64_t number) {
  const bool is_stateless = std::holds_alternative<rules::Descent>(rule);
  const auto has_state = [&](int i) { return !is_stateless && param.state[i].defined(); };
  at::Tensor weight = widened(as_real(param.parameter));
  std::array<at::Tensor, rules::kMaxStates> state;
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (!has_state(i)) continue;
    state[i] = is_packed(param.state[i]) ? unpack(param.state[i], i == 0, weight.sizes())
                                         : widened(as_real(param.state[i]));
  }

  const at::Tensor scaled = as_real(gradient).to(weight.scalar_type()) * gradient_scale;
  std::visit(
      [&](const auto& any) {
        any.template step<TensorMath>(param.step_count())(weight, scaled, state.data());
      },
      rule);

  const auto key = [&](int array) { return kernels::noise_key(param.steps, number, array); };
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (!has_state(i)) continue;
    store_rounded(as_real(param.state[i]),
                  is_packed(param.state[i]) ? pack(state[i], i == 0, key(i + 1)) : state[i],
                  key(i + 1));
  }
  store_rounded(as_real(param.parameter), weight, key(0));
}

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
