#include "stoker/memory/offload/manager.h"

#include "stoker/allocator/pool.h"

namespace stoker::memory {

OffloadManager::OffloadManager(const TrainState& subject, OffloadStore::Options options)
    : subject_(subject), options_(std::move(options)) {
  if (options_.spill_dir) tier();  // One that cannot be used is refused now.
}

const std::shared_ptr<OffloadStore>& OffloadManager::tier() {
  if (!tier_) tier_ = std::make_shared<OffloadStore>(subject_.device, options_);
  return tier_;
}

std::shared_ptr<OffloadedWeights> OffloadManager::weights() const {
  return weights_ && weights_->is_active() ? weights_ : nullptr;
}

void OffloadManager::place(const TrainingPlan& plan) {
  const at::Device device = subject_.device;
  const auto all_resident = [&](const std::vector<at::Tensor>& tensors) {
    return std::ranges::all_of(tensors,
                               [&](const at::Tensor& each) { return is_resident(each, device); });
  };
  const auto own_weights = [&]() -> OffloadedWeights& {
    if (!weights_) weights_ = std::make_shared<OffloadedWeights>(subject_.model, tier(), false);
    return *weights_;
  };
  const std::vector<at::Tensor> state = subject_.state_tensors();
  const std::vector<at::Tensor> movable = offloadable_weights(*subject_.model, device);
  const bool has_taken = std::ranges::any_of(subject_.optimizer->parameters(), is_taken);

  // What leaves goes first, to make room for what comes.
  if (plan.offload_optimizer) {
    route_offloaded_tensors();
    move_home(state, *tier(), /*footprint=*/0);
  }
  if (plan.offload_weights) {
    own_weights().adopt();
    weights_->set_prefetch_bytes(plan.prefetch_bytes);
  } else if (weights() || !all_resident(movable) || !all_resident(gradients_of(movable))) {
    own_weights().release();
  }
  if (!plan.offload_optimizer && !has_taken && !all_resident(state)) move_to_device(state, *tier());
  if (subject_.ema && !subject_.ema->averages().is_swapped_in()) {
    subject_.ema->averages().entries_to_update();
  }

  activations_ = plan.kept_activation_bytes
                     ? std::make_shared<OffloadedActivations>(tier(), *plan.kept_activation_bytes)
                     : nullptr;
  if (device.is_cpu()) allocator::pool::release_free_pages();
}

std::unique_ptr<PlannedHooks> OffloadManager::begin_pass(int64_t recomputed_blocks) {
  end_pass();
  if (weights()) weights_->adopt();
  return std::make_unique<PlannedHooks>(weights(), activations_, recomputed_blocks);
}

void OffloadManager::end_pass() {
  if (weights_) weights_->end_pass();
}

}  // namespace stoker::memory
