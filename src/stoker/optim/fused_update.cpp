#include "stoker/optim/fused_update.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/allocator/spill.h"
#include "stoker/kernels/low_precision_state.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/narrow_state.h"
#include "stoker/optim/step_by_torch.h"
#include "stoker/optim/torch_fused.h"
#include "stoker/optim/update_kernel.h"
#include "stoker/runtime/arrays.h"

namespace stoker::optim {
namespace {

using Entry = Averages::Entry;

/// Whether any memory belongs to two slots, which two threads would then update at once.
bool overlap(std::span<const ParamState> slots) {
  std::vector<std::span<const char>> ranges;
  ranges.reserve(slots.size());
  for (const ParamState& slot : slots) {
    const at::Tensor& weight = slot.parameter;
    if ((suits_kernel(weight) || TorchFusedStep::takes(slot)) && weight.numel() > 0) {
      ranges.emplace_back(static_cast<const char*>(weight.const_data_ptr()), weight.nbytes());
    }
  }
  std::ranges::sort(ranges, {}, [](auto range) { return range.data(); });
  return std::ranges::adjacent_find(ranges, [](auto low, auto high) {
           return low.data() + low.size() > high.data();
         }) != ranges.end();
}

void check(const ParamState& slot) {
  const at::Tensor& weight = slot.parameter;
  slot.check_state();
  TORCH_CHECK_VALUE(weight.grad().sizes() == weight.sizes(), "a gradient has shape ",
                    weight.grad().sizes(), ", but its parameter has ", weight.sizes());
  TORCH_CHECK_VALUE(
      !weight.is_complex() || !std::holds_alternative<rules::Adafactor>(slot.algorithm),
      "Adafactor cannot step a complex parameter; use FusedAdamW");
}

/// The slot's gradient, dense and if possible in its weight's layout.
at::Tensor in_layout_of(const at::Tensor& weight, const at::Tensor& gradient) {
  const at::Tensor dense = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
  return same_layout(dense, weight) || !weight.is_non_overlapping_and_dense()
             ? dense
             : at::empty_like(weight, dense.options()).copy_(dense);
}

bool slot_suits_kernel(const ParamState& slot, const at::Tensor& gradient) {
  const at::Tensor& weight = slot.parameter;
  return suits_kernel(weight) && suits_kernel(gradient) && gradient.device() == weight.device() &&
         (!slot.packs_state() || weight.is_contiguous());
}

bool average_suits_kernel(const Entry& entry) {
  return suits_kernel(entry.weight) && suits_kernel(entry.average) && !is_half(entry.average) &&
         entry.average.device() == entry.weight.device();
}

/// Hands slots to the kernels, each with its average.
class Pass {
 public:
  Pass(const Blend& blend, bool shares_memory, at::Tensor verdict)
      : blend_(blend), shares_memory_(shares_memory), verdict_(std::move(verdict)) {
    for (const Entry& entry : blend.entries) unmoved_[entry.weight.unsafeGetTensorImpl()] = &entry;
  }

  /// Steps the slot by the next `run` at the latest. The gradient must live until then.
  void add(const ParamState& slot, const kernels::Rule& rule, const at::Tensor& gradient,
           double scale, int64_t number) {
    const at::Tensor& weight = slot.parameter;
    if (!slot_suits_kernel(slot, gradient)) {
      const bool is_fused = !shares_memory_ && TorchFusedStep::takes(slot);
      ++(is_fused ? fallbacks_.to_fused_ops : fallbacks_.to_plain_ops);
      return is_fused ? torchs_.add(slot, gradient)
                      : step_by_torch(slot, rule, gradient, scale, number);
    }
    auto& target = targets_[weight.device()].emplace_back(target_of(slot, rule, gradient, number));
    if (shares_memory_) return run(scale);
    const auto found = unmoved_.find(weight.unsafeGetTensorImpl());
    if (found != unmoved_.end() && average_suits_kernel(*found->second)) {
      target.average = mutable_floats(found->second->average);
      unmoved_.erase(found);
    }
  }

  void run(double scale) {
    for (const auto& [device, targets] : std::exchange(targets_, {})) {
      const kernels::FusedUpdate job{targets, static_cast<float>(scale),
                                     static_cast<float>(blend_.rate)};
      device.is_cpu() ? kernels::run(update_isa().value_or(Isa::portable), job)
                      : update_on_cuda(device, job, verdict_);
    }
    torchs_.run(scale);
  }

  /// Comes last, since a weight that is not stepped may share the memory of one that is.
  void move_other_averages() {
    std::vector<const Entry*> others;
    for (const Entry& entry : blend_.entries) {
      if (unmoved_.erase(entry.weight.unsafeGetTensorImpl()) == 0 || entry.is_shared()) continue;
      if (!average_suits_kernel(entry)) {
        others.push_back(&entry);
        continue;
      }
      // The kernel only reads it, and a writable pointer would end any copy-on-write sharing.
      const kernels::Array values = runtime::array_of(entry.weight);
      targets_[entry.weight.device()].push_back(
          {.size = entry.weight.numel(),
           .weight = {const_cast<void*>(values.data), values.format},
           .average = mutable_floats(entry.average)});
    }
    run(1);
    if (others.empty()) return;
    blend_by_torch(others, blend_.rate, verdict_.defined() ? allows_step(verdict_) : at::Tensor());
  }

  Fallbacks fallbacks() const { return fallbacks_; }

 private:
  Blend blend_;
  bool shares_memory_;
  at::Tensor verdict_;
  std::unordered_map<const c10::TensorImpl*, const Entry*> unmoved_;
  std::unordered_map<c10::Device, std::vector<kernels::UpdateTarget>> targets_;
  TorchFusedStep torchs_;
  Fallbacks fallbacks_;
};

/// One matrix at a time, so that only one direction is in memory.
template <class Rule>
void step_matrix(Pass& pass, const ParamState& slot, const Rule& rule, const at::Tensor& gradient,
                 double scale, int64_t number) {
  if (slot.parameter.numel() == 0) return;
  rules::DirectionInput input{slot.parameter, widened(gradient), scale, {}, slot.steps};
  std::ranges::transform(slot.state, input.state.begin(), widened);
  const rules::Direction direction = rule.direction(input);
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (input.state[i].is_same(slot.state[i])) continue;
    store_rounded(slot.state[i], input.state[i], kernels::noise_key(slot.steps, number, i + 1));
  }
  const at::Tensor values = in_layout_of(slot.parameter, direction.values);
  pass.add(slot, direction.descent, values, 1, number);
  pass.run(1);
}

}  // namespace

Blend Blend::of(EMA* ema) {
  return ema ? Blend{ema->averages().entries_to_blend(), ema->next_rate()} : Blend{};
}

bool can_follow_verdict(std::span<const ParamState> slots, const Blend& blend) {
  if (slots.empty() || slots.front().parameter.is_cpu()) return false;
  const c10::Device device = slots.front().parameter.device();
  const auto follows = [&](const ParamState& slot) {
    // A skip would have to take new state away again.
    const bool has_state = slot.state[0].defined() || !slot.state_names()[0];
    return slot.parameter.device() == device && slot.is_elementwise() && has_state &&
           slot_suits_kernel(slot, slot.parameter.grad());
  };
  const auto is_there = [&](const Entry& entry) {
    return entry.weight.device() == device && entry.average.device() == device;
  };
  return std::ranges::all_of(slots, follows) && std::ranges::all_of(blend.entries, is_there) &&
         !overlap(slots);
}

std::optional<std::string> reason_for_own_step(std::span<const ParamState> slots) {
  if (slots.empty() || !slots.front().is_torchs) return std::nullopt;
  const auto any = [&](const auto& test) {
    return std::ranges::any_of(slots, test, &ParamState::parameter);
  };
  if (any([](const at::Tensor& weight) { return weight.grad().is_sparse(); })) {
    return "a gradient is sparse";
  }
  // torch would round most changes to a 16-bit weight away.
  if (any([](const at::Tensor& weight) { return is_half(weight); })) return std::nullopt;
  for (const ParamState& slot : slots) {
    const at::Tensor& weight = slot.parameter;
    if (slot_suits_kernel(slot, weight.grad()) || TorchFusedStep::takes(slot)) continue;
    if (!weight.is_cpu()) return c10::str("no fused kernel takes its weights on ", weight.device());
    if (!update_isa()) return "the kernel failed its check";
    if (!suits_kernel(weight)) return "a parameter is not a plain, dense fp32 tensor";
    if (!is_plain_float(weight.grad())) return "a gradient is not a plain fp32 tensor";
  }
  if (overlap(slots)) return "two parameters share memory";
  return std::nullopt;
}

Fallbacks fused_update(std::span<ParamState> slots, double gradient_scale, const Blend& blend,
                       const at::Tensor& verdict) {
  const c10::NoGradGuard no_grad;
  const allocator::UnmapGuard in_case_of_offload;
  std::ranges::for_each(slots, check);
  std::vector<at::Tensor> gradients;
  for (ParamState& slot : slots) {
    slot.prepare_state();
    gradients.push_back(in_layout_of(slot.parameter, slot.parameter.grad()));
  }

  Pass pass(blend, overlap(slots), verdict);
  const auto for_each_rule = [&](const auto& work) {
    for (int64_t i = 0; i < std::ssize(slots); ++i) {
      std::visit([&](const auto& rule) { work(rule, i); }, slots[i].algorithm);
    }
  };
  for_each_rule([&]<class Rule>(const Rule& rule, int64_t i) {
    if constexpr (Elementwise<Rule>) pass.add(slots[i], rule, gradients[i], gradient_scale, i);
  });
  pass.run(gradient_scale);
  for_each_rule([&]<class Rule>(const Rule& rule, int64_t i) {
    if constexpr (!Elementwise<Rule>)
      step_matrix(pass, slots[i], rule, gradients[i], gradient_scale, i);
  });
  pass.move_other_averages();

  for (ParamState& slot : slots) {
    ++slot.steps;
    slot.parameter.unsafeGetTensorImpl()->bump_version();  // Stale graphs must notice.
  }
  return pass.fallbacks();
}

}  // namespace stoker::optim
