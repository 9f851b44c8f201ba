#include "stoker/optim/fused_update.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <unordered_map>

#include "stoker/allocator/spill.h"
#include "stoker/kernels/low_precision_state.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/low_precision_state.h"
#include "stoker/optim/torch_update.h"
#include "stoker/optim/update_kernel.h"
#include "stoker/runtime/arrays.h"

namespace stoker::optim {
namespace {

using Entry = Averages::Entry;

/// Whether any memory belongs to two parameters, which two threads would then update at once.
bool overlap(std::span<const ParamState> params) {
  std::vector<std::span<const char>> ranges;
  ranges.reserve(params.size());
  for (const ParamState& param : params) {
    const at::Tensor& weight = param.parameter;
    if ((suits_kernel(weight) || TorchFusedStep::takes(param)) && weight.numel() > 0) {
      ranges.emplace_back(static_cast<const char*>(weight.const_data_ptr()), weight.nbytes());
    }
  }
  std::ranges::sort(ranges, {}, [](auto range) { return range.data(); });
  return std::ranges::adjacent_find(ranges, [](auto low, auto high) {
           return low.data() + low.size() > high.data();
         }) != ranges.end();
}

void check(const ParamState& param) {
  const at::Tensor& weight = param.parameter;
  param.check_state();
  TORCH_CHECK_VALUE(weight.grad().sizes() == weight.sizes(), "a gradient has shape ",
                    weight.grad().sizes(), ", but its parameter has ", weight.sizes());
  TORCH_CHECK_VALUE(
      !weight.is_complex() || !std::holds_alternative<rules::Adafactor>(param.algorithm),
      "Adafactor cannot step a complex parameter; use FusedAdamW");
}

/// The parameter's gradient, dense and if possible in its weight's layout.
at::Tensor in_layout_of(const at::Tensor& weight, const at::Tensor& gradient) {
  const at::Tensor dense = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
  return same_layout(dense, weight) || !weight.is_non_overlapping_and_dense()
             ? dense
             : at::empty_like(weight, dense.options()).copy_(dense);
}

bool param_suits_kernel(const ParamState& param, const at::Tensor& gradient) {
  const at::Tensor& weight = param.parameter;
  return suits_kernel(weight) && suits_kernel(gradient) && gradient.device() == weight.device() &&
         (!param.packs_state() || weight.is_contiguous());
}

bool average_suits_kernel(const Entry& entry) {
  return suits_kernel(entry.weight) && suits_kernel(entry.average) && !is_half(entry.average) &&
         entry.average.device() == entry.weight.device();
}

/// Hands parameters to the kernels, each with its average.
class Launcher {
 public:
  Launcher(const AverageUpdate& averaging, bool shares_memory, at::Tensor clip_result)
      : averaging_(averaging), shares_memory_(shares_memory), clip_result_(std::move(clip_result)) {
    unmoved_.reserve(averaging.entries.size());
    for (const Entry& entry : averaging.entries)
      unmoved_[entry.weight.unsafeGetTensorImpl()] = &entry;
  }

  void reserve(c10::Device device, size_t targets) { targets_[device].reserve(targets); }

  /// Steps the parameter by the next `run` at the latest. The gradient must live until then.
  void add(const ParamState& param, const kernels::Rule& rule, const at::Tensor& gradient,
           double scale, int64_t number) {
    const at::Tensor& weight = param.parameter;
    if (!param_suits_kernel(param, gradient)) {
      const bool is_fused = !shares_memory_ && TorchFusedStep::takes(param);
      ++(is_fused ? fallbacks_.to_fused_ops : fallbacks_.to_plain_ops);
      return is_fused ? torchs_.add(param, gradient)
                      : step_by_torch(param, rule, gradient, scale, number);
    }
    auto& target = targets_[weight.device()].emplace_back(target_of(param, rule, gradient, number));
    if (shares_memory_) return run(scale);
    const auto found = unmoved_.find(weight.unsafeGetTensorImpl());
    if (found != unmoved_.end() && average_suits_kernel(*found->second)) {
      target.average = mutable_floats(found->second->average);
      unmoved_.erase(found);
    }
  }

  void run(double scale) {
    for (const auto& [device, targets] : std::exchange(targets_, {})) {
      if (targets.empty()) continue;
      const kernels::FusedUpdate job{targets, static_cast<float>(scale),
                                     static_cast<float>(averaging_.one_minus_decay)};
      device.is_cpu() ? kernels::run(update_isa().value_or(Isa::portable), job)
                      : update_on_cuda(device, job, clip_result_);
    }
    torchs_.run(scale);
  }

  /// Comes last, since a weight that is not stepped may share the memory of one that is.
  void move_other_averages() {
    std::vector<const Entry*> others;
    for (const Entry& entry : averaging_.entries) {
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
    average_by_torch(others, averaging_.one_minus_decay,
                     clip_result_.defined() ? allows_step(clip_result_) : at::Tensor());
  }

  Fallbacks fallbacks() const { return fallbacks_; }

 private:
  AverageUpdate averaging_;
  bool shares_memory_;
  at::Tensor clip_result_;
  ska::flat_hash_map<const c10::TensorImpl*, const Entry*> unmoved_;
  std::unordered_map<c10::Device, std::vector<kernels::UpdateTarget>> targets_;
  TorchFusedStep torchs_;
  Fallbacks fallbacks_;
};

/// One matrix at a time, so that only one direction is in memory.
template <class Rule>
void step_matrix(Launcher& launcher, const ParamState& param, const Rule& rule,
                 const at::Tensor& gradient, double scale, int64_t number) {
  if (param.parameter.numel() == 0) return;
  rules::DirectionInput input{param.parameter, widened(gradient), scale, {}, param.steps};
  std::ranges::transform(param.state, input.state.begin(), widened);
  const rules::Direction direction = rule.direction(input);
  for (int i = 0; i < rules::kMaxStates; ++i) {
    if (input.state[i].is_same(param.state[i])) continue;
    store_rounded(param.state[i], input.state[i], kernels::noise_key(param.steps, number, i + 1));
  }
  const at::Tensor values = in_layout_of(param.parameter, direction.values);
  launcher.add(param, direction.descent, values, 1, number);
  launcher.run(1);
}

}  // namespace

AverageUpdate AverageUpdate::of(EMA* ema) {
  return ema ? AverageUpdate{ema->averages().entries_to_average(), ema->one_minus_decay()}
             : AverageUpdate{};
}

bool can_skip_on_gpu(std::span<const ParamState> params, const AverageUpdate& averaging) {
  if (params.empty() || params.front().parameter.is_cpu()) return false;
  const c10::Device device = params.front().parameter.device();
  const auto follows = [&](const ParamState& param) {
    // A skip would have to take new state away again.
    const bool has_state = param.state[0].defined() || !param.state_names()[0];
    return param.parameter.device() == device && param.is_elementwise() && has_state &&
           param_suits_kernel(param, param.parameter.grad());
  };
  const auto is_there = [&](const Entry& entry) {
    return entry.weight.device() == device && entry.average.device() == device;
  };
  return std::ranges::all_of(params, follows) && std::ranges::all_of(averaging.entries, is_there) &&
         !overlap(params);
}

std::optional<std::string> reason_for_own_step(std::span<const ParamState> params) {
  if (params.empty() || !params.front().is_torchs) return std::nullopt;
  const auto any = [&](const auto& test) {
    return std::ranges::any_of(params, test, &ParamState::parameter);
  };
  if (any([](const at::Tensor& weight) { return weight.grad().is_sparse(); })) {
    return "a gradient is sparse";
  }
  // torch would round most changes to a 16-bit weight away.
  if (any([](const at::Tensor& weight) { return is_half(weight); })) return std::nullopt;
  for (const ParamState& param : params) {
    const at::Tensor& weight = param.parameter;
    if (param_suits_kernel(param, weight.grad()) || TorchFusedStep::takes(param)) continue;
    if (!weight.is_cpu()) return c10::str("no fused kernel takes its weights on ", weight.device());
    if (!update_isa()) return "the kernel failed its check";
    if (!suits_kernel(weight)) return "a parameter is not a plain, dense fp32 tensor";
    if (!is_plain_float(weight.grad())) return "a gradient is not a plain fp32 tensor";
  }
  if (overlap(params)) return "two parameters share memory";
  return std::nullopt;
}

Fallbacks fused_update(std::span<ParamState> params, double gradient_scale,
                       const AverageUpdate& averaging, const at::Tensor& clip_result) {
  const c10::NoGradGuard no_grad;
  const allocator::UnmapGuard in_case_of_offload;
  std::ranges::for_each(params, check);
  std::vector<at::Tensor> gradients;
  gradients.reserve(params.size());
  for (ParamState& param : params) {
    param.prepare_state();
    gradients.push_back(in_layout_of(param.parameter, param.parameter.grad()));
  }

  Launcher launcher(averaging, overlap(params), clip_result);
  if (!params.empty()) launcher.reserve(params.front().parameter.device(), params.size());
  const auto for_each_rule = [&](const auto& work) {
    for (int64_t i = 0; i < std::ssize(params); ++i) {
      std::visit([&](const auto& rule) { work(rule, i); }, params[i].algorithm);
    }
  };
  for_each_rule([&]<class Rule>(const Rule& rule, int64_t i) {
    if constexpr (Elementwise<Rule>) launcher.add(params[i], rule, gradients[i], gradient_scale, i);
  });
  launcher.run(gradient_scale);
  for_each_rule([&]<class Rule>(const Rule& rule, int64_t i) {
    if constexpr (!Elementwise<Rule>)
      step_matrix(launcher, params[i], rule, gradients[i], gradient_scale, i);
  });
  launcher.move_other_averages();

  for (ParamState& param : params) {
    ++param.steps;
    param.parameter.unsafeGetTensorImpl()->bump_version();  // Stale graphs must notice.
  }
  return launcher.fallbacks();
}

}  // namespace stoker::optim
