#include "stoker/optim/fused_update.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/kernels/narrow_state.h"
#include "stoker/optim/narrow_state.h"
#include "stoker/optim/step_by_torch.h"
#include "stoker/optim/update_kernel.h"
#include "stoker/runtime/arrays.h"
#include "stoker/runtime/spill.h"

namespace stoker::optim {
namespace {

using Entry = Averages::Entry;

/// Whether any memory belongs to two slots, which two threads would then update at once.
bool overlap(std::span<const Slot> slots) {
  std::vector<std::span<const char>> ranges;
  ranges.reserve(slots.size());
  for (const Slot& slot : slots) {
    const at::Tensor& weight = slot.parameter;
    if (suits_kernel(weight) && weight.numel() > 0) {
      ranges.emplace_back(static_cast<const char*>(weight.const_data_ptr()), weight.nbytes());
    }
  }
  std::ranges::sort(ranges, {}, [](auto range) { return range.data(); });
  return std::ranges::adjacent_find(ranges, [](auto low, auto high) {
           return low.data() + low.size() > high.data();
         }) != ranges.end();
}

void check(const Slot& slot) {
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

void blend_by_torch(const Entry& entry, double rate) {
  const at::Tensor& average = entry.average;
  if (!average.is_floating_point() && !average.is_complex())
    return void(average.copy_(entry.weight));
  const at::Tensor weight = entry.weight.to(average.options());
  average.copy_(at::where(average.lerp_(weight, rate).isfinite(), average, weight));
}

/// Hands slots to the kernel, each with its average.
class Pass {
 public:
  Pass(const Blend& blend, bool shares_memory)
      : isa_(update_isa()), rate_(blend.rate), shares_memory_(shares_memory) {
    for (const Entry& entry : blend.entries) unmoved_[entry.weight.unsafeGetTensorImpl()] = &entry;
  }

  /// Steps the slot by the next `run` at the latest. The gradient must live until then.
  void add(const Slot& slot, const kernels::Rule& rule, const at::Tensor& gradient, double scale,
           int64_t number) {
    const at::Tensor& weight = slot.parameter;
    const bool packed = slot.packs_state();
    if (!isa_ || !suits_kernel(weight) || !suits_kernel(gradient) ||
        (packed && !weight.is_contiguous())) {
      ++by_torch_;
      return step_by_torch(slot, rule, gradient, scale, number);
    }
    kernels::UpdateTarget& target = targets_.emplace_back(
        kernels::UpdateTarget{rule, slot.age(), number, weight.numel(),
                              runtime::mutable_array_of(weight), runtime::array_of(gradient)});
    target.state_is_packed = packed;
    for (int i = 0; i < rules::kMaxStates && !std::holds_alternative<rules::Descent>(rule); ++i) {
      const at::Tensor& state = slot.state[i];
      target.state[i] = is_packed(state) ? kernels::MutableArray(state.mutable_data_ptr(), {})
                                         : runtime::mutable_array_of(state);
    }
    if (shares_memory_) return run(scale);
    const auto found = unmoved_.find(weight.unsafeGetTensorImpl());
    if (found != unmoved_.end() && takes(*found->second)) {
      target.average = mutable_floats(found->second->average);
      unmoved_.erase(found);
    }
  }

  void run(double scale) {
    if (isa_ && !targets_.empty()) {
      kernels::run(*isa_, kernels::FusedUpdate{targets_, static_cast<float>(scale),
                                               static_cast<float>(rate_)});
    }
    targets_.clear();
  }

  /// Comes last, since a weight that is not stepped may share the memory of one that is.
  void move_other_averages() {
    // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): they are independent.
    for (const auto& [weight, entry] : unmoved_) {
      if (!takes(*entry)) {
        blend_by_torch(*entry, rate_);
        continue;
      }
      // The kernel only reads it, and a writable pointer would end any copy-on-write sharing.
      const kernels::Array values = runtime::array_of(entry->weight);
      targets_.push_back({.size = entry->weight.numel(),
                          .weight = {const_cast<void*>(values.data), values.format},
                          .average = mutable_floats(entry->average)});
    }
    run(1);
  }

  size_t by_torch() const { return by_torch_; }

 private:
  bool takes(const Entry& entry) const {
    return isa_ && suits_kernel(entry.weight) && is_plain_float(entry.average);
  }

  std::optional<Isa> isa_;
  double rate_;
  bool shares_memory_;
  std::unordered_map<const c10::TensorImpl*, const Entry*> unmoved_;
  std::vector<kernels::UpdateTarget> targets_;
  size_t by_torch_ = 0;
};

/// One matrix at a time, so that only one direction is in memory.
template <class Rule>
void step_matrix(Pass& pass, const Slot& slot, const Rule& rule, const at::Tensor& gradient,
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

std::optional<std::string> reason_for_own_step(std::span<const Slot> slots) {
  if (slots.empty() || !slots.front().is_torchs) return std::nullopt;
  const auto any = [&](const auto& test) {
    return std::ranges::any_of(slots, test, &Slot::parameter);
  };
  if (any([](const at::Tensor& weight) { return weight.grad().is_sparse(); })) {
    return "a gradient is sparse";
  }
  // torch would round most changes to a 16-bit weight away.
  if (any([](const at::Tensor& weight) { return is_half(weight); })) return std::nullopt;
  if (!update_isa()) return "the kernel failed its check";
  for (const Slot& slot : slots) {
    const at::Tensor& weight = slot.parameter;
    if (!weight.is_cpu()) return c10::str("the weights are on ", weight.device());
    if (!suits_kernel(weight)) return "a parameter is not a plain, dense fp32 tensor";
    if (!is_plain_float(weight.grad())) return "a gradient is not a plain fp32 tensor";
  }
  if (overlap(slots)) return "two parameters share memory";
  return std::nullopt;
}

size_t fused_update(std::span<Slot> slots, double gradient_scale, const Blend& blend) {
  const c10::NoGradGuard no_grad;
  const runtime::Sweeping in_case_of_offload;
  std::ranges::for_each(slots, check);
  std::vector<at::Tensor> gradients;
  for (Slot& slot : slots) {
    slot.prepare_state();
    gradients.push_back(in_layout_of(slot.parameter, slot.parameter.grad()));
  }

  Pass pass(blend, overlap(slots));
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

  for (Slot& slot : slots) {
    ++slot.steps;
    slot.parameter.unsafeGetTensorImpl()->bump_version();  // Stale graphs must notice.
  }
  return pass.by_torch();
}

}  // namespace stoker::optim
