#include "stoker/optim/queued_update.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <unordered_set>

#include "stoker/hardware/device.h"
#include "stoker/optim/cuda_update.h"
#include "stoker/optim/fused_update.h"

namespace stoker::optim {

QueuedUpdate::QueuedUpdate(OptimizerRef optimizer, std::vector<ParamState> slots, EMA* ema)
    : optimizer_(std::move(optimizer)),
      slots_(std::move(slots)),
      ema_(ema),
      arrived_(slots_.front().parameter.device().type()) {}

std::unique_ptr<QueuedUpdate> QueuedUpdate::start(const OptimizerRef& optimizer,
                                                  const UpdateSettings& settings) {
  if (!settings.fused || settings.norm) return nullptr;
  auto offered = optimizer->slots();
  auto* slots = std::get_if<std::vector<ParamState>>(&offered);
  if (!slots) return nullptr;
  const Blend blend = Blend::of(settings.ema);
  if (!can_follow_verdict(*slots, blend)) return nullptr;

  std::unique_ptr<QueuedUpdate> queued(
      new QueuedUpdate(optimizer, std::move(*slots), settings.ema));
  std::vector<at::Tensor> gradients;
  gradients.reserve(queued->slots_.size());
  for (const ParamState& slot : queued->slots_) gradients.push_back(slot.parameter.grad());
  const at::Tensor verdict =
      judge_on_cuda(gradients, settings.gradient_scale, settings.max_grad_norm);
  queued->verdict_on_gpu_ = verdict;
  queued->verdict_ =
      at::empty(verdict.sizes(), at::TensorOptions(verdict.dtype()).pinned_memory(true));
  queued->verdict_.copy_(verdict, /*non_blocking=*/true);
  queued->arrived_.record(current_stream(verdict.device()));

  fused_update(queued->slots_, 1, blend, verdict);
  optimizer->store(queued->slots_);
  if (settings.ema) {
    settings.ema->count_update();
    queued->ema_updates_ = settings.ema->updates();
  }
  return queued;
}

at::Tensor QueuedUpdate::is_made() const { return allows_step(verdict_on_gpu_); }

UpdateResult QueuedUpdate::finish() {
  arrived_.synchronize();
  const Verdict verdict = Verdict::from(verdict_);
  UpdateResult result{.grad_norm = verdict.norm, .gradients = slots_.size(), .method = "fused"};
  if (verdict.not_finite) {
    result.not_finite = slots_[*verdict.not_finite].parameter;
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
  std::erase_if(slots_, [&](const ParamState& slot) {
    return slot.state[0].defined() && !present.contains(slot.state[0].storage().data());
  });
  for (ParamState& slot : slots_) --slot.steps;
  optimizer_->store(slots_);
}

}  // namespace stoker::optim
