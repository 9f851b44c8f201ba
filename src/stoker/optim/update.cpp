#include "stoker/optim/update.h"

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "stoker/hardware/device.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/fused_update.h"
#include "stoker/optim/norm.h"

namespace stoker::optim {
namespace {

/// The parameters that have a gradient, each once.
std::vector<at::Tensor> with_gradients(std::span<const at::Tensor> parameters) {
  std::vector<at::Tensor> found;
  ska::flat_hash_set<const c10::TensorImpl*> seen;
  seen.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined() && seen.insert(parameter.unsafeGetTensorImpl()).second) {
      found.push_back(parameter);
    }
  }
  return found;
}

std::string method_of(Fallbacks fallbacks, size_t count) {
  if (fallbacks.to_plain_ops > 0) {
    return c10::str("with ", fallbacks.to_plain_ops, " of ", count,
                    " tensors on torch's ops, for their device, type or layout");
  }
  return fallbacks.to_fused_ops > 0 ? "by torch's fused op" : "fused";
}

/// Why the optimizer must run its own step, or nothing if the fused update has stood in for it.
std::optional<std::string> try_fused(Optimizer& optimizer, double scale,
                                     const AverageUpdate& averaging, UpdateResult& result) {
  auto offered = optimizer.param_states();
  if (auto* refusal = std::get_if<NotAdopted>(&offered)) return std::move(refusal->reason);
  auto& params = std::get<std::vector<ParamState>>(offered);
  if (auto reason = reason_for_own_step(params)) return reason;
  result.method = method_of(fused_update(params, scale, averaging), params.size());
  optimizer.store(params);
  return std::nullopt;
}

void own_step(Optimizer& optimizer, std::span<const at::Tensor> parameters, double scale,
              const AverageUpdate& averaging) {
  if (scale != 1) {
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& parameter : parameters) {
      // Unscaled in 16 bits, a gradient may vanish. Stoker's optimizers take a wider one.
      if (optimizer.is_stokers()) parameter.mutable_grad() = widened(parameter.grad());
      gradients.push_back(parameter.grad());
    }
    if (!gradients.empty()) at::_foreach_mul_(gradients, scale);
  }
  optimizer.step();
  fused_update({}, 1, averaging);
}

}  // namespace

UpdateResult update(Optimizer& optimizer, std::span<const at::Tensor> parameters,
                    const UpdateSettings& settings) {
  const std::vector<at::Tensor> live = with_gradients(parameters);
  std::vector<at::Tensor> gradients;
  gradients.reserve(live.size());
  for (const at::Tensor& parameter : live) gradients.push_back(parameter.grad());

  const double norm = settings.norm ? settings.norm(live) : global_norm(gradients);
  UpdateResult result{.grad_norm = norm * settings.gradient_scale, .gradients = gradients.size()};
  if (!std::isfinite(result.grad_norm)) {
    const auto culprit = std::ranges::find_if(live, [](const at::Tensor& parameter) {
      return !std::isfinite(global_norm({&parameter.grad(), 1}));
    });
    result.not_finite = culprit == live.end() ? parameters.front() : *culprit;
    return result;
  }

  const double scale =
      settings.gradient_scale * kernels::clip_factor(result.grad_norm, settings.max_grad_norm);
  const AverageUpdate averaging = AverageUpdate::of(settings.ema);
  const std::optional<std::string> obstacle =
      settings.fused ? try_fused(optimizer, scale, averaging, result) : "fused_optimizer is off";
  if (obstacle) {
    own_step(optimizer, live, scale, averaging);
    result.method = "by its own step() as " + *obstacle;
    result.rounds_to_nearest =
        !optimizer.is_stokers() &&
        std::ranges::any_of(live, [](const at::Tensor& weight) { return is_half(weight); });
  }
  if (settings.ema) settings.ema->count_update();
  return result;
}

QueuedUpdate::QueuedUpdate(OptimizerRef optimizer, std::vector<ParamState> params, EMA* ema)
    : optimizer_(std::move(optimizer)),
      params_(std::move(params)),
      ema_(ema),
      arrived_(params_.front().parameter.device().type()) {}

std::unique_ptr<QueuedUpdate> QueuedUpdate::start(const OptimizerRef& optimizer,
                                                  const UpdateSettings& settings) {
  if (!settings.fused || settings.norm) return nullptr;
  auto offered = optimizer->param_states();
  auto* params = std::get_if<std::vector<ParamState>>(&offered);
  if (!params) return nullptr;
  const AverageUpdate averaging = AverageUpdate::of(settings.ema);
  if (!can_skip_on_gpu(*params, averaging)) return nullptr;

  std::unique_ptr<QueuedUpdate> queued(
      new QueuedUpdate(optimizer, std::move(*params), settings.ema));
  std::vector<at::Tensor> gradients;
  gradients.reserve(queued->params_.size());
  for (const ParamState& param : queued->params_) gradients.push_back(param.parameter.grad());
  const at::Tensor clip_result =
      grad_norm_on_cuda(gradients, settings.gradient_scale, settings.max_grad_norm);
  queued->clip_result_on_gpu_ = clip_result;
  queued->clip_result_ =
      at::empty(clip_result.sizes(), at::TensorOptions(clip_result.dtype()).pinned_memory(true));
  queued->clip_result_.copy_(clip_result, /*non_blocking=*/true);
  queued->arrived_.record(current_stream(clip_result.device()));

  fused_update(queued->params_, 1, averaging, clip_result);
  optimizer->store(queued->params_);
  if (settings.ema) {
    settings.ema->count_update();
    queued->ema_updates_ = settings.ema->updates();
  }
  return queued;
}

at::Tensor QueuedUpdate::is_made() const { return allows_step(clip_result_on_gpu_); }

UpdateResult QueuedUpdate::finish() {
  arrived_.synchronize();
  const ClipResult clip_result = ClipResult::from(clip_result_);
  UpdateResult result{
      .grad_norm = clip_result.norm, .gradients = params_.size(), .method = "fused"};
  if (clip_result.not_finite) {
    result.not_finite = params_[*clip_result.not_finite].parameter;
    take_counts_back();
  }
  return result;
}

void QueuedUpdate::take_counts_back() {
  // State that the user has loaded meanwhile has counts of its own.
  if (ema_ && ema_->updates() == ema_updates_) ema_->count_update(-1);
  std::unordered_set<const void*> present;
  for (const at::Tensor& tensor : state_tensors(*optimizer_))
    present.insert(tensor.storage().data());
  std::erase_if(params_, [&](const ParamState& param) {
    return param.state[0].defined() && !present.contains(param.state[0].storage().data());
  });
  for (ParamState& param : params_) --param.steps;
  optimizer_->store(params_);
}

}  // namespace stoker::optim
