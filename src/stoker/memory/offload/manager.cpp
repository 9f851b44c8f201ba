#include "stoker/memory/offload/manager.h"

#include "stoker/allocator/pool.h"
#include "stoker/optim/averages.h"

namespace stoker::memory {

OffloadManager::OffloadManager(const TrainState& train_state, OffloadStore::Options options)
    : train_state_(train_state), options_(std::move(options)) {
  if (options_.spill_dir) store();  // One that cannot be used is refused now.
}

const std::shared_ptr<OffloadStore>& OffloadManager::store() {
  if (!store_) store_ = std::make_shared<OffloadStore>(train_state_.device, options_);
  return store_;
}

std::shared_ptr<OffloadedWeights> OffloadManager::weights() const {
  return weights_ && weights_->is_active() ? weights_ : nullptr;
}

void OffloadManager::place(const TrainingPlan& plan) {
  const at::Device device = train_state_.device;
  const auto all_resident = [&](const std::vector<at::Tensor>& tensors) {
    return std::ranges::all_of(tensors,
                               [&](const at::Tensor& each) { return is_resident(each, device); });
  };
  const auto own_weights = [&]() -> OffloadedWeights& {
    if (!weights_)
      weights_ = std::make_shared<OffloadedWeights>(train_state_.model, store(), false);
    return *weights_;
  };
  const std::vector<at::Tensor> state = train_state_.state_tensors();
  const std::vector<at::Tensor> movable = offloadable_weights(*train_state_.model, device);
  const bool has_exclusive =
      std::ranges::any_of(train_state_.optimizer->parameters(), is_exclusively_offloaded);

  // What leaves goes first, to make room for what comes.
  if (plan.offload_optimizer) {
    route_offloaded_tensors();
    move_to_store(state, *store(), /*footprint=*/0);
  }
  if (plan.offload_weights) {
    own_weights().adopt();
    weights_->set_prefetch_bytes(plan.prefetch_bytes);
  } else if (weights() || !all_resident(movable) || !all_resident(gradients_of(movable))) {
    own_weights().release();
  }
  if (!plan.offload_optimizer && !has_exclusive && !all_resident(state))
    move_to_device(state, *store());
  if (train_state_.ema && !train_state_.ema->averages().is_swapped_in()) {
    train_state_.ema->averages().entries_to_update();
  }

  activations_ = plan.kept_activation_bytes
                     ? std::make_shared<OffloadedActivations>(store(), *plan.kept_activation_bytes)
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
