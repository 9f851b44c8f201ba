#include "stoker/optim/fused_update.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "stoker/runtime/kernel_choice.h"

namespace stoker::optim {
namespace {

double sum_of_squares(Isa isa, std::span<const std::span<const float>> tensors) {
  double sum = 0;
  kernels::run(isa, kernels::SumOfSquares{tensors, &sum});
  return sum;
}

bool agrees(Isa isa) {
  using runtime::nearly_equal;
  constexpr int64_t kSize = 37;
  const at::Tensor gradient = runtime::sample({kSize});
  const at::Tensor start = runtime::sample({kSize}, 1);
  const at::Tensor weight = start.clone();
  const at::Tensor average = start.clone();
  const at::Tensor mean = at::zeros_like(start);
  const at::Tensor square = at::zeros_like(start);
  const kernels::UpdateTarget target{Adam{.lr = 0.5, .eps = 0.25}.rule(0),
                                     kSize,
                                     mutable_floats(weight),
                                     floats(gradient),
                                     {mutable_floats(mean), mutable_floats(square)},
                                     mutable_floats(average)};
  kernels::run(isa, kernels::FusedUpdate{{&target, 1}, 1, 0.5});

  const std::span values(floats(gradient), kSize);
  const at::Tensor expected = start - 0.5 * gradient / (gradient.abs() + 0.25);
  return nearly_equal(weight, expected) && nearly_equal(average, (start + expected) / 2) &&
         nearly_equal(mean, 0.1 * gradient) && nearly_equal(square, 0.001 * gradient * gradient) &&
         std::abs(sum_of_squares(isa, {&values, 1}) - (gradient * gradient).sum().item<double>()) <
             1e-4;
}

constinit const runtime::KernelChoice kChoice("update", &agrees);

bool is_dense_float(const at::Tensor& tensor) {
  return is_plain_float(tensor) && tensor.is_non_overlapping_and_dense();
}

/// Whether any memory belongs to two slots, which two threads would then update at once.
bool overlap(std::span<const Slot> slots) {
  std::vector<std::span<const float>> ranges;
  ranges.reserve(slots.size());
  for (const Slot& slot : slots) {
    if (slot.parameter.numel() > 0)
      ranges.emplace_back(floats(slot.parameter), slot.parameter.numel());
  }
  std::ranges::sort(ranges, {}, [](auto range) { return range.data(); });
  return std::ranges::adjacent_find(ranges, [](auto low, auto high) {
           return low.data() + low.size() > high.data();
         }) != ranges.end();
}

/// Gives the slot all its state, in the parameter's layout. Returns its gradient in that layout.
at::Tensor prepare(Slot& slot) {
  const at::Tensor& weight = slot.parameter;
  const auto in_layout = [&](const at::Tensor& tensor) {
    return same_layout(tensor, weight) ? tensor : at::empty_like(weight).copy_(tensor);
  };
  if (!counts_steps(slot.algorithm)) slot.steps = slot.state[0].defined() ? 1 : 0;
  for (at::Tensor& state : std::span(slot.state).first(state_names(slot.algorithm).size())) {
    state = state.defined() ? in_layout(state) : at::zeros_like(weight);
  }
  return in_layout(weight.grad());
}

kernels::UpdateTarget target_of(const Slot& slot, const at::Tensor& gradient) {
  kernels::UpdateTarget target{
      .rule = std::visit([&](const auto& settings) { return settings.rule(slot.steps); },
                         slot.algorithm),
      .size = slot.parameter.numel(),
      .weight = mutable_floats(slot.parameter),
      .gradient = floats(gradient)};
  for (size_t i = 0; i < state_names(slot.algorithm).size(); ++i) {
    target.state[i] = mutable_floats(slot.state[i]);
  }
  return target;
}

}  // namespace

double global_norm(std::span<const at::Tensor> gradients) {
  const c10::NoGradGuard no_grad;
  const std::optional<Isa> isa = kChoice.get();
  std::vector<std::span<const float>> ours;
  std::vector<at::Tensor> others;
  for (const at::Tensor& gradient : gradients) {
    if (isa && is_dense_float(gradient)) {
      ours.emplace_back(floats(gradient), gradient.numel());
      continue;
    }
    // Repeated indices of a sparse gradient add up before they are squared.
    at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
    const at::ScalarType wide = values.is_mps() ? at::kFloat : at::kDouble;
    const at::Tensor norm = at::linalg_vector_norm(values, 2, std::nullopt, false,
                                                   c10::promoteTypes(values.scalar_type(), wide));
    others.push_back(others.empty() ? norm : norm.to(others.front().options()));
  }
  double sum = isa ? sum_of_squares(*isa, ours) : 0;
  if (!others.empty()) sum += at::stack(others).square().sum().item<double>();
  return std::sqrt(sum);
}

std::optional<std::string> obstacle_to_fusing(std::span<const Slot> slots) {
  if (!kChoice.get()) return "the kernel failed its check";
  for (const Slot& slot : slots) {
    const at::Tensor& weight = slot.parameter;
    if (!weight.is_cpu()) return c10::str("the weights are on ", weight.device());
    if (!is_dense_float(weight)) return "a parameter is not a plain, dense fp32 tensor";
    if (weight.grad().is_sparse()) return "a gradient is sparse";
    if (!is_plain_float(weight.grad()) || weight.grad().sizes() != weight.sizes()) {
      return "a gradient is not a plain fp32 tensor of its parameter's shape";
    }
    for (const at::Tensor& state : slot.state) {
      if (state.defined() && (!is_plain_float(state) || state.sizes() != weight.sizes())) {
        return "its state does not match a parameter's shape and type";
      }
    }
  }
  if (overlap(slots)) return "two parameters share memory";
  return std::nullopt;
}

void fused_update(std::span<Slot> slots, double gradient_scale, EMA* ema) {
  const c10::NoGradGuard no_grad;
  const std::optional<Isa> isa = kChoice.get();
  std::vector<at::Tensor> gradients;
  std::vector<kernels::UpdateTarget> targets;
  for (Slot& slot : slots)
    targets.push_back(target_of(slot, gradients.emplace_back(prepare(slot))));

  // A weight that is not stepped is averaged after those that are, whose memory it may share.
  std::vector<kernels::UpdateTarget> only_averaged;
  std::vector<const EMA::Entry*> left_to_torch;
  if (ema) {
    std::unordered_map<const c10::TensorImpl*, size_t> stepped(slots.size());
    for (size_t i = 0; i < slots.size(); ++i) stepped[slots[i].parameter.unsafeGetTensorImpl()] = i;
    for (const EMA::Entry& entry : ema->entries_to_update()) {
      if (!isa || !is_dense_float(entry.weight) || !is_dense_float(entry.average)) {
        left_to_torch.push_back(&entry);
      } else if (const auto found = stepped.find(entry.weight.unsafeGetTensorImpl());
                 found != stepped.end()) {
        targets[found->second].average = mutable_floats(entry.average);
      } else {
        only_averaged.push_back({.size = entry.weight.numel(),
                                 .weight = mutable_floats(entry.weight),
                                 .average = mutable_floats(entry.average)});
      }
    }
  }

  const double rate = ema ? 1 - ema->decay() : 0;
  if (isa) {
    for (const auto* part : {&targets, &only_averaged}) {
      kernels::run(*isa, kernels::FusedUpdate{*part, static_cast<float>(gradient_scale),
                                              static_cast<float>(rate)});
    }
  }
  for (const EMA::Entry* entry : left_to_torch) {
    entry->average.lerp_(entry->weight.to(entry->average.scalar_type()), rate);
  }
  for (Slot& slot : slots) {
    ++slot.steps;
    slot.parameter.unsafeGetTensorImpl()->bump_version();  // Stale graphs must notice.
  }
  if (ema) ema->count_update();
}

}  // namespace stoker::optim
