#include "stoker/optim/queued_update.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/hardware/device.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/fused_update.h"

namespace stoker::optim {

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
